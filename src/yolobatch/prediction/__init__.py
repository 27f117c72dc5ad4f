"""Inference with a trained model on new images and videos."""
