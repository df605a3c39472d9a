"""The one registry of parts: their kinds, their settings and the digests of their source."""
