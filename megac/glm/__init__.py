"""GLM's blank-infilling objective, its data and its attention mask."""

from megac.glm.datasets import build_train_valid_test_datasets
from megac.glm.objective import build_mask_matrix, masked_loss
from megac.tokenizer.glm import GLMTokenizer

__all__ = ["GLMTokenizer", "build_mask_matrix", "build_train_valid_test_datasets", "masked_loss"]
