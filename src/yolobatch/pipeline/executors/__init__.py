"""Running a plan's steps, locally or through SLURM."""
