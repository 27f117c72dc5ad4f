"""Processes, threads, resource limits and console output."""
