"""Readers and writers for the annotation formats."""
