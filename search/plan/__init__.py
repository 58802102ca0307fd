"""What a plan is, and the geometry that the estimator and the runtime share."""
