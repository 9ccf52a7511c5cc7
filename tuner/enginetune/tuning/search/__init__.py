"""The search: which candidate to try next, what came of it, and which one wins."""
