"""The request and the plan. Nothing here imports torch."""
