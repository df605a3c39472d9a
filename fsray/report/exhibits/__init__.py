"""The report's tables and figures. Each is a function of the record, listed in `lineup`."""
