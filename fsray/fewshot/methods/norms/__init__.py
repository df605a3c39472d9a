"""Layers that take the place of a backbone's batch norms, one to a file."""
