"""Adaptations to the target's unlabelled images, one to a file."""
