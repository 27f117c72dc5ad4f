"""Hyperparameter search: its space, strategy and trials."""
