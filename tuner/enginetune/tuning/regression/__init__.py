"""The measurements of the regression check. Its verdict is in `catalog.rules`."""
