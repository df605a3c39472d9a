"""From a cell's settings to its stages, with the checks that refuse a study."""
