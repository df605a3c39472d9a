"""The learning methods, as plain functions of tensors and settings."""
