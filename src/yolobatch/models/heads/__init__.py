"""The anchor-based and anchor-free detection heads."""
