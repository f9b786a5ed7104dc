"""Where benchmarks/memory.py finds `describe_state`."""

from trainer.checkpointing import describe_state

__all__ = ["describe_state"]
