"""Paired tests, sequential tests and effects, on plain arrays and frames."""
