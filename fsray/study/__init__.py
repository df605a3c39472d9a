"""From a study's definition to its cells, and from cells to a graph of stages."""
