"""What fsray supplies around a step: the passes over batches or episodes, and their state."""
