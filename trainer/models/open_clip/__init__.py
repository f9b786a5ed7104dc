"""Models by their open_clip names."""
