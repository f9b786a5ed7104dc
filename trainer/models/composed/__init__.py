"""A timm image model and a Transformers text encoder, under new projections."""
