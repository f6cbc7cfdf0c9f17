"""Launching ranks, their process groups and collectives, and the pipeline between them."""
