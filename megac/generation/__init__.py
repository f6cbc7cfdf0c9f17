"""Decoding with a cache, through the layers that train."""

from megac.generation.answers import Answer, Beam, Token
from megac.generation.calls import complete, generate, stream
from megac.generation.requests import Request
from megac.generation.text import Speller

__all__ = ["Answer", "Beam", "Request", "Speller", "Token", "complete", "generate", "stream"]
