"""Frozen, validated settings, named random streams and the errors that users meet."""
