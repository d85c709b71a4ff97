"""Holding each row of a state layer to the history that its slot has."""
