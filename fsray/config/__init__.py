"""The settings of a cell: frozen, validated, and known by their dotted names."""
