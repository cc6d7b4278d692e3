"""The Prefect and MLflow servers and the workers that hffsl starts for a workspace."""
