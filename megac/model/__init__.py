"""The models, and their settings."""

from megac.model.config import ModelConfig
from megac.model.gpt import GPTModel
from megac.model.language_model import LanguageModel
from megac.model.mamba import MambaModel

__all__ = ["GPTModel", "LanguageModel", "MambaModel", "ModelConfig"]
