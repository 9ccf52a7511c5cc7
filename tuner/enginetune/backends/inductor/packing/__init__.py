"""Packs the tokens of all rows into one row, so that a transformer spends no time on padding."""
