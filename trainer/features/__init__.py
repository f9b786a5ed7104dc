"""A model's outputs for a whole set: cached for training and curation, or written to a file and searched."""
