"""The layout of OUT, and which of its files yolobatch manages."""
