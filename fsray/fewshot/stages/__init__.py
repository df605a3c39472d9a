"""Stages: pure functions of their own settings and their parents' artifacts."""
