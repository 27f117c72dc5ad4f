"""From a user's labelled images to immutable dataset versions."""
