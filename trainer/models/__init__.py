"""Towers of our own, and adapters for other libraries' models."""
