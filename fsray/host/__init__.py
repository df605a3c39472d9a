"""The machine that fsray runs on: its cores, memory, devices, paths and credentials."""
