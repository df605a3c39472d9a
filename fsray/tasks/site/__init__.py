"""A folder for the PYTHONPATH of a run's processes."""
