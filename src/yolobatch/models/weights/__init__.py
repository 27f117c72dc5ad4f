"""Reading and writing weights files, without torch."""
