"""Converts models between megac's checkpoints and other formats, with a few tensors in memory at a time."""
