"""The Python API. `enginetune` exports it, and the command line calls it."""
