"""GLM's blank-infilling objective, its data and its attention mask."""

from megac.glm.datasets import build_train_valid_test_datasets
from megac.glm.losses import masked_loss
from megac.glm.mask import build_mask_matrix
from megac.tokenizer.glm import GLMTokenizer

__all__ = ["GLMTokenizer", "build_mask_matrix", "build_train_valid_test_datasets", "masked_loss"]
