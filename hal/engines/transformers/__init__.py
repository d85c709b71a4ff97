"""A small engine that runs transformers' models on hal."""
