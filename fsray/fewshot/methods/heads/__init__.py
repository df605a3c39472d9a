"""Heads, one to a file."""
