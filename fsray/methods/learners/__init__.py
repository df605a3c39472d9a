"""The methods that are trained on episodes."""
