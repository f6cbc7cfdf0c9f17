"""Megatron's indexed datasets, the GPT datasets over them, and the data loader."""
