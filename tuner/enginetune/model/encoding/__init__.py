"""Turns texts and images into tensors, for a job's samples and for a caller alike. Neither needs transformers."""
