"""The input pipeline, from cached images to augmented batches on the device."""
