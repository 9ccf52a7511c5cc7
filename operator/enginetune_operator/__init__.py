"""The Kubernetes operator: turns TuningJobs into Jobs, and their results into status and Engines."""
