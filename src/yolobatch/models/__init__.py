"""The detector, its specification and its weights."""
