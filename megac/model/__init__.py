"""The models, and their settings."""

from megac.model.config import ModelConfig
from megac.model.gpt import GPTModel
from megac.model.language_model import LanguageModel

__all__ = ["GPTModel", "LanguageModel", "ModelConfig"]
