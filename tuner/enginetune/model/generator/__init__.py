"""Prepares a checkpoint that generates or transcribes. Its examples come from generations of the original."""
