"""What a few-shot cell's episodes say. It needs no torch."""
