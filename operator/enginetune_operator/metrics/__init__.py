"""What the operator tells Prometheus. docs/monitoring.md lists it all."""
