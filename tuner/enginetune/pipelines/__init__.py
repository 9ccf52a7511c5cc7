"""Texts and images in, answers out: what a kind of model needs around its engine."""
