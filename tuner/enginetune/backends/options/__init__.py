"""Options, and candidates that give them values.

An option is declared once, beside the code that acts on it. Validation, the search space, cache keys, the report and
the manual's tables all derive from that declaration.
"""
