"""Artifacts by key. Tables and MLflow runs are derived from what is stored here."""
