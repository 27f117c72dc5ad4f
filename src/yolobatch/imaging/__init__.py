"""Decoding, tone mapping, letterboxing and drawing of images and videos, without torch."""
