"""What a user calls, from Python or through a command."""
