"""What a Hugging Face model's folder says beside its architecture, kept from an import for generation and export."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from megac.convert.family import Settings
from megac.convert.huggingface import CONFIG, without_infinity
from megac.core.textfiles import read_json_object
from megac.generation.generation_config import KEYS, token_ids
from megac.tokenizer import Tokenizer
from megac.tokenizer.base import GENERATION_CONFIG_FILE

Imported: TypeAlias = Mapping[str, Mapping[str, Any]]

_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def read(folder: Path) -> Imported:
    """Older folders have their generation settings in config.json."""
    config = {key: without_infinity(value) for key, value in read_json_object(folder / CONFIG).items()}
    if (folder / GENERATION_CONFIG_FILE).exists():
        return {CONFIG: config, GENERATION_CONFIG_FILE: read_json_object(folder / GENERATION_CONFIG_FILE)}
    return {CONFIG: config, GENERATION_CONFIG_FILE: {key: config[key] for key in KEYS if config.get(key) is not None}}


def check_ends(imported: Imported, ids: int, rows: int, folder: Path) -> None:
    """Only a tokenizer's `ids` are generated. An end token beyond the `rows` never was."""
    settings = Settings(imported[GENERATION_CONFIG_FILE], folder)
    for token in token_ids(settings.record, "eos_token_id", folder):
        if ids <= token < rows:
            settings.refuse(f"eos_token_id names {token}, but the tokenizer has only {ids} ids, so no text would end")


def for_export(imported: Imported, tokenizer: Tokenizer | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """The special tokens' keys for config.json, and generation_config.json."""
    ids = dict.fromkeys(_TOKEN_IDS) | {key: imported[CONFIG].get(key) for key in _TOKEN_IDS if CONFIG in imported}
    generation = dict(imported.get(GENERATION_CONFIG_FILE, {}))
    if tokenizer is None:
        return ids, generation
    own = {"bos_token_id": next(iter(tokenizer.prefix_and_suffix[0]), None), "eos_token_id": tokenizer.eod}
    ids |= {key: token for key, token in own.items() if ids[key] is None}
    if GENERATION_CONFIG_FILE not in imported:
        generation = {key: token for key, token in ids.items() if token is not None}
    if tokenizer.eod not in (ends := token_ids(generation, "eos_token_id", GENERATION_CONFIG_FILE)):
        generation["eos_token_id"] = [*ends, tokenizer.eod] if ends else tokenizer.eod
    return ids, generation
