"""Checks what this machine or pod can do, for `enginetune doctor`."""
