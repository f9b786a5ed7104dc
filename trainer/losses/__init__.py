"""A class for each loss."""
