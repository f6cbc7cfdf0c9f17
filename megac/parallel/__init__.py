"""Ranks: their groups, the pipeline's stages, and the data-parallel units."""
