"""Weights from and to other formats, one tensor at a time."""
