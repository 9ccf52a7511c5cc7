"""Runs a built model. Tuning measures through the same code that serves."""
