"""GLM's blank-infilling objective, its data and its attention mask."""

from megac.glm.mask import build_mask_matrix

__all__ = ["build_mask_matrix"]
