"""Trainings on episodes, one to a file: learners, and what goes around a learner."""
