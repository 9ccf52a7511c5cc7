"""The prepare stage: fetch and check a model, find valid inputs, and compute the reference outputs."""
