"""Trainings on batches of the labelled source, one to a file."""
