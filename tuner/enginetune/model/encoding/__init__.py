"""Turns texts and images into tensors, and scores into answers, for a job and for a caller alike."""
