"""The models, and their settings."""

from megac.model.config import ModelConfig
from megac.model.language_model import LanguageModel
from megac.model.models import GPTModel, MambaModel

__all__ = ["GPTModel", "LanguageModel", "MambaModel", "ModelConfig"]
