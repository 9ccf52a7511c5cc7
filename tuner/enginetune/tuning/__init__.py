"""The stages of a job, the same in a pod and on one machine: prepare, search, finals, publish."""
