"""Scoring models: retrieval, zero-shot classification and validation loss."""
