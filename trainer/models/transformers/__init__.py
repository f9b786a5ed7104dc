"""Models from Hugging Face Transformers."""
