"""`python -m enginetune` is the `enginetune` command."""

from enginetune.cli import main

main()
