"""Decoders whose caches are written in place on a GPU. `backends.caches` describes the layout."""
