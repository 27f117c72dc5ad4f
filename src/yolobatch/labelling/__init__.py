"""Detection of label errors in a dataset."""
