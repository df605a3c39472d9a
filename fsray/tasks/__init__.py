"""A user's own function or command as a task."""
