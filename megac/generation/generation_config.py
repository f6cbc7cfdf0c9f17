"""What an imported model's generation_config.json asks of `megac generate` and `megac serve`."""

from collections.abc import Mapping, Sequence
from typing import Any

from megac.core.typed_json import get_field
from megac.errors import InputError
from megac.tokenizer import Tokenizer
from megac.tokenizer.base import GENERATION_CONFIG_FILE

_HONOURED = (
    *("bos_token_id", "eos_token_id", "stop_strings", "max_length", "max_new_tokens", "min_length", "min_new_tokens"),
    *("repetition_penalty", "suppress_tokens"),
)
# These change even a greedy text, unless they are empty or have the value given here.
_REFUSED = {
    **dict.fromkeys(("bad_words_ids", "begin_suppress_tokens", "sequence_bias", "force_words_ids", "constraints")),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "penalty_alpha", "token_healing"), 0),
    **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty")),
    **dict.fromkeys(("watermarking_config", "dola_layers", "max_time")),
}
# The way to search or sample is each call's own choice. These only go back into an export.
_OF_THE_CALL = (
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff"),
    *("num_beams", "num_beam_groups", "diversity_penalty", "length_penalty", "early_stopping", "num_return_sequences"),
    *("pad_token_id", "renormalize_logits", "remove_invalid_values"),
)
KEYS = (*_HONOURED, *_REFUSED, *_OF_THE_CALL)


def token_ids(record: Mapping[str, Any], key: str, where: object) -> list[int]:
    """Of a key that holds one id, several or none."""
    value = record.get(key)
    ids = value if isinstance(value, list) else [] if value is None else [value]
    if not all(type(token) is int for token in ids):
        raise InputError(f"{where}: {key} is {value!r:.80}, expected a token id or a list of them")
    return ids


def without_settings(tokenizer: Tokenizer) -> None:
    """Leaves only the tokens that start and end a text."""
    record = tokenizer.imported.get(GENERATION_CONFIG_FILE, {})
    tokenizer.imported = {**tokenizer.imported, GENERATION_CONFIG_FILE: {key: record.get(key) for key in _HONOURED[:2]}}


class GenerationConfig:
    """For any other model, only that a text starts and ends at `eod`. Without a tokenizer, no id ends one."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._record = record = tokenizer.imported.get(GENERATION_CONFIG_FILE, {}) if tokenizer else {}
        for key, idle in _REFUSED.items():
            if record.get(key) not in (None, [], idle):
                raise InputError(
                    f"the model's {GENERATION_CONFIG_FILE} sets {key}, which megac does not implement; "
                    "--no-generation-config generates without that file's settings"
                )
        size, ends = (tokenizer.vocab_size, tokenizer.end_tokens) if tokenizer else (0, [])
        starts = [token for token in token_ids(record, "bos_token_id", GENERATION_CONFIG_FILE) if 0 <= token < size]
        self.ends, self.start = ends, (starts or ends)[:1]
        stops = self._get("stop_strings", str | list, [])
        self.stop_strings: list[str] = [stops] if isinstance(stops, str) else stops
        if not all(isinstance(stop, str) and stop for stop in self.stop_strings):
            raise InputError(f"{GENERATION_CONFIG_FILE}: stop_strings is {stops!r:.80}, expected texts")

    def _get(self, key: str, kind: Any, default: Any) -> Any:
        return default if self._record.get(key) is None else get_field(self._record, key, kind, GENERATION_CONFIG_FILE)

    def _new_tokens(self, end: str, prompt: Sequence[int]) -> int | None:
        """At the "min" or "max" end. The older key counts the prompt too."""
        length = self._get(f"{end}_length", int, None)
        return self._get(f"{end}_new_tokens", int, None if length is None else max(length - len(prompt), 0))

    def most_tokens(self, prompt: Sequence[int]) -> int | None:
        return self._new_tokens("max", prompt)

    def settings(self, prompt: Sequence[int]) -> dict[str, Any]:
        """For a Request."""
        return {
            "min_tokens": self._new_tokens("min", prompt) or 0,
            "repetition_penalty": self._get("repetition_penalty", float, 1.0),
            "banned_tokens": token_ids(self._record, "suppress_tokens", GENERATION_CONFIG_FILE),
        }
