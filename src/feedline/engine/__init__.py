"""Runs a pipeline: the plan, the workers, collation and timing."""
