"""Fitting anchors to box sizes, without torch."""
