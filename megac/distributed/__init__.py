"""Launching ranks, their process groups and collectives, and pipeline parallelism."""
