"""Runs the passes and the precisions that a back end declares."""
