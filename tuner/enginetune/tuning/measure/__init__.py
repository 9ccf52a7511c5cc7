"""Checks and times candidates, in a child process that may crash or hang without harm."""
