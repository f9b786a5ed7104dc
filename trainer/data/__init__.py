"""Data sets and loaders that suit a model."""
