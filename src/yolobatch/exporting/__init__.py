"""Model export to the formats of other inference runtimes."""
