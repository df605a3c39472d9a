"""The tables and figures that only a few-shot study has."""
