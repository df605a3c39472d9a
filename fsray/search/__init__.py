"""Searches over settings: spaces, budgets, and Optuna, which only this package imports."""
