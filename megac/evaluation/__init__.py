"""A model's exact perplexity and bits per byte, over whole texts or files."""

from megac.evaluation.perplexity import Score, evaluate, evaluate_files

__all__ = ["Score", "evaluate", "evaluate_files"]
