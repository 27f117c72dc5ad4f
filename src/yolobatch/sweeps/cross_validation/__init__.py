"""Cross-validation: its folds and their pooled metrics."""
