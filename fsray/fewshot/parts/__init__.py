"""The registry of few-shot parts: their kinds, their settings and the checks of a value."""
