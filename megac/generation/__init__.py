"""Decoding with a cache, through the layers that train."""

from megac.generation.api import complete, generate, stream
from megac.generation.requests import Answer, Beam, Request, Token
from megac.generation.text import Speller

__all__ = ["Answer", "Beam", "Request", "Speller", "Token", "complete", "generate", "stream"]
