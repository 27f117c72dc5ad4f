"""Source listing, and detection of a source's formats and layout."""
