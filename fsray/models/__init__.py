"""Backbones and their norm variants."""
