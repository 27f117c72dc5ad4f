"""The inference path from images to detections, shared by validation, `evaluate`, `predict` and `load`."""
