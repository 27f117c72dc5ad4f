"""Converting and validating images and annotations."""
