"""The run folder. Nothing else knows the names of its files."""
