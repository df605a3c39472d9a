"""Cross-domain few-shot learning, the node that fsray ships with."""
