"""Cross-domain few-shot learning, the task that fsray ships with."""
