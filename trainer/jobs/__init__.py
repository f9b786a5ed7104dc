"""Building a job and running it."""
