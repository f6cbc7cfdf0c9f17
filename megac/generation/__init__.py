"""Text generation with a KV cache and continuous batching, through the same layers that train."""

from megac.generation.api import complete, generate, stream
from megac.generation.conversation import Conversation
from megac.generation.detokenizer import Speller
from megac.generation.requests import Answer, Beam, Request, Token

__all__ = ["Answer", "Beam", "Conversation", "Request", "Speller", "Token", "complete", "generate", "stream"]
