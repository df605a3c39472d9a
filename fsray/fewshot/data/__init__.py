"""From image files to batches and episodes."""
