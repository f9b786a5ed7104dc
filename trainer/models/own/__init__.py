"""A user's plain `nn.Module` with `encode_image` and `encode_text`."""
