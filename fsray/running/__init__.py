"""A run from start to end: it ties the plan, the engine, MLflow and the result files together."""
