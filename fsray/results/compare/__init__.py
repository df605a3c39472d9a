"""`fsray compare`: paired tests on any table of runs."""
