"""Softmax attention over pages and ragged keys."""
