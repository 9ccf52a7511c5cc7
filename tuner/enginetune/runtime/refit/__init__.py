"""New weights for a built engine."""
