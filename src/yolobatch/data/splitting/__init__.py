"""Assigning images to splits without leakage."""
