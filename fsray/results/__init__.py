"""Cells, records and verdicts, and the files that keep them."""
