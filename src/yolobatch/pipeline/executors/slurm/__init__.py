"""Submitting steps to SLURM, and running them in containers."""
