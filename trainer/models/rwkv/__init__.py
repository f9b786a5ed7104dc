"""RWKV-CLIP."""
