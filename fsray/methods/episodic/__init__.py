"""Trainings on episodes, which bring their own head, one to a file."""
