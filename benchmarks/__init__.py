"""fsray's speed against its peers and its limits: `python -m benchmarks`."""
