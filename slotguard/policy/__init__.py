"""Settings, and the limits that they give a job. Takes ads, returns decisions, and does no I/O."""
