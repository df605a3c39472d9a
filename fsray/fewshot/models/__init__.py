"""Backbones, their weights, and the layers that steps put into them."""
