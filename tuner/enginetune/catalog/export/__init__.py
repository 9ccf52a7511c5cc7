"""Writes engines into a model repository for the Triton Inference Server."""
