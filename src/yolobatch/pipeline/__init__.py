"""The step graph and its execution: completion markers, staleness, leases and overwrite protection."""
