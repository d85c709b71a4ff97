"""From a model's config.json to its layer specs, without transformers."""
