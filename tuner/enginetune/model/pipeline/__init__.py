"""Reads what a checkpoint says of itself, and gives its model the pipeline that follows from that."""
