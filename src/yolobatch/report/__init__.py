"""Self-contained HTML reports: inline SVG and images, without scripts or network requests."""
