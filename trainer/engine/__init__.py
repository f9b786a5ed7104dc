"""The loop and the step, with validation and checkpointing."""
