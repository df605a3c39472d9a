"""From stored observations to tables. Nothing here needs torch."""
