"""The settings of an imported model's generation_config.json, as `megac generate` and `megac serve` apply them."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from msgspec import Meta

from megac.core.typed_json import get_field
from megac.errors import InputError
from megac.tokenizer import Tokenizer
from megac.tokenizer.base import GENERATION_CONFIG_FILE

_SUPPORTED = (
    *("bos_token_id", "eos_token_id", "stop_strings", "max_length", "max_new_tokens", "min_length", "min_new_tokens"),
    *("repetition_penalty", "suppress_tokens"),
)
# These change even a greedy text, unless they are empty or have the value given here.
_UNSUPPORTED = {
    **dict.fromkeys(("bad_words_ids", "begin_suppress_tokens", "sequence_bias", "force_words_ids", "constraints")),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "penalty_alpha", "token_healing"), 0),
    **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty")),
    **dict.fromkeys(("watermarking_config", "dola_layers", "max_time")),
}
# Each request chooses how to sample or search, so these are only written back by an export.
_SET_PER_REQUEST = (
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff"),
    *("num_beams", "num_beam_groups", "diversity_penalty", "length_penalty", "early_stopping", "num_return_sequences"),
    *("pad_token_id", "renormalize_logits", "remove_invalid_values"),
)
KEYS = (*_SUPPORTED, *_UNSUPPORTED, *_SET_PER_REQUEST)

_StopString = Annotated[str, Meta(min_length=1)]


def token_ids(record: Mapping[str, Any], key: str, where: object) -> list[int]:
    """Reads a key that holds one id, a list of ids, or null."""
    ids = get_field(record, key, int | list[int], where, default=[])
    return ids if isinstance(ids, list) else [ids]


def bos_ids(tokenizer: Tokenizer) -> list[int]:
    """The prompt for an empty text: an imported model's bos_token_id, or else the token that ends a text."""
    named = token_ids(tokenizer.imported.get(GENERATION_CONFIG_FILE, {}), "bos_token_id", GENERATION_CONFIG_FILE)
    return ([token for token in named if 0 <= token < tokenizer.vocab_size] or tokenizer.end_tokens)[:1]


def keep_only_special_tokens(tokenizer: Tokenizer) -> None:
    """Drops every setting but bos_token_id and eos_token_id, for --no-generation-config."""
    record = tokenizer.imported.get(GENERATION_CONFIG_FILE, {})
    tokenizer.imported = {
        **tokenizer.imported,
        GENERATION_CONFIG_FILE: {key: record.get(key) for key in _SUPPORTED[:2]},
    }


class GenerationConfig:
    """For a model that was not imported, a text starts and ends with `eod`. Without a tokenizer, no id ends it."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._record = record = tokenizer.imported.get(GENERATION_CONFIG_FILE, {}) if tokenizer else {}
        for key, off in _UNSUPPORTED.items():
            if record.get(key) not in (None, [], off):
                raise InputError(
                    f"the model's {GENERATION_CONFIG_FILE} sets {key}, which megac does not implement; "
                    "--no-generation-config generates without that file's settings"
                )
        self.bos_ids, self.eos_ids = (bos_ids(tokenizer), tokenizer.end_tokens) if tokenizer else ([], [])
        stops = self._get("stop_strings", _StopString | list[_StopString], [])
        self.stop_strings: list[str] = [stops] if isinstance(stops, str) else stops

    def _get(self, key: str, kind: Any, default: Any) -> Any:
        return get_field(self._record, key, kind, GENERATION_CONFIG_FILE, default)

    def _new_tokens(self, bound: str, prompt: Sequence[int]) -> int | None:
        """`bound` is "min" or "max". The older keys, min_length and max_length, count the prompt too."""
        length = self._get(f"{bound}_length", int, None)
        return self._get(f"{bound}_new_tokens", int, None if length is None else max(length - len(prompt), 0))

    def max_new_tokens(self, prompt: Sequence[int]) -> int | None:
        return self._new_tokens("max", prompt)

    def request_settings(self, prompt: Sequence[int]) -> dict[str, Any]:
        """Keyword arguments for a Request with this prompt."""
        return {
            "min_tokens": self._new_tokens("min", prompt) or 0,
            "repetition_penalty": self._get("repetition_penalty", float, 1.0),
            "banned_tokens": token_ids(self._record, "suppress_tokens", GENERATION_CONFIG_FILE),
        }
