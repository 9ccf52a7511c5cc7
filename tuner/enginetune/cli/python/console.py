"""The two consoles: standard output for results, and standard error for all else. Neither reads text as markup."""

from rich.console import Console

out = Console(markup=False, emoji=False, highlight=False)
err = Console(markup=False, emoji=False, highlight=False, stderr=True)
