"""One entrypoint per step: `python -m yolobatch.jobs.STEP --data SOURCE --out OUT [options]`."""
