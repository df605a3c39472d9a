"""Layouts: the ways in which images and their labels lie on a disk."""
