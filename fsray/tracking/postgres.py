"""A PostgreSQL address, as MLflow needs it."""

import re


def with_driver(uri: str) -> str:
    """For a plain PostgreSQL address, SQLAlchemy picks a driver that fsray does not install."""
    return re.sub(r"^postgres(ql)?://", "postgresql+psycopg2://", uri)
