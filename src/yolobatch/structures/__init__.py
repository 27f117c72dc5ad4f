"""Labels, detections and box geometry, depending only on NumPy."""
