"""Files of conversations: checks each line, tokenizes it through the chat template, and caches the result.

A cache file holds the tokens as int32, with ~id for a token that is not trained; then three int64 for each conversation
(its line's number, its length, and the place of its first trained token); then the number of conversations. It is named
by a hash of all that it is computed from, and written atomically, so it is never stale or incomplete.
"""

import fcntl
import hashlib
import json
import os
import sys
import tempfile
from array import array
from collections.abc import Generator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import compress, pairwise
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megac.core.files import AtomicFile, delete_partial_files, exit_on_signals, map_file
from megac.core.textfiles import FilePath, parse_json_line
from megac.core.typed_json import get_field
from megac.data.index_cache import digest
from megac.data.preprocessing import Record, encode, read_records
from megac.errors import InputError
from megac.tokenizer import Tokenizer
from megac.tokenizer.chat import checked_messages
from megac.tokenizer.turns import Message

_VERSION = 2  # of the cache's format, and of the rules that give its contents
_ROLES = "system", "developer", "user", "assistant", "tool", "ipython", "function"
_TODAY = datetime(2025, 1, 1)  # for templates that print the date, so that a job's tokens do not depend on when it runs
_BYTES_PER_WORKER, _MAX_WORKERS, _REPORT_SECONDS = 2 << 20, 32, 10


def _check_tool_calls(messages: list[Message], trained_text: str) -> None:
    """A template without tools makes an empty answer of a tool call, and the model would learn to give that."""
    for number, message in enumerate(messages, 1):
        match message.get("tool_calls"):
            case [{"function": {"name": str(name)}} | {"name": str(name)}, *_]:
                if name not in trained_text and message.get("weight", 1) and not message.get("content"):
                    raise InputError(
                        f"message {number} has only tool_calls, which the chat template leaves out; "
                        "give a --chat-template that writes them, or write them in the message's content"
                    )


@dataclass(frozen=True)
class ConversationEncoder:
    """`prompt_format` is that of Megatron's SFTTokenizer, whose rules then apply."""

    tokenizer: Tokenizer
    trains_on_all: bool = False
    prompt_format: str | None = None

    @property
    def fingerprint(self) -> str:
        tokenizer = self.tokenizer
        settings = tokenizer.chat_templates, tokenizer.named_tokens, tokenizer.added_tokens, tokenizer.end_tokens
        rules = _VERSION, self.trains_on_all, self.prompt_format
        return digest(tokenizer.fingerprint, json.dumps(settings, sort_keys=True), rules)

    def _conversations(self, messages: list[Message]) -> list[list[Message]]:
        for number, message in enumerate(messages):
            if message["role"] not in _ROLES:
                roles = ", ".join(_ROLES)
                raise InputError(f"message {number + 1} has the role {message['role']!r:.40}, expected one of {roles}")
            if self.prompt_format not in (None, "default") and message["role"] == "assistant":
                follows_prompt = number and messages[number - 1]["role"] in ("user", "tool")
                if not (follows_prompt and message.get("content")):
                    raise InputError(f"message {number + 1} must have content, and follow a user's or a tool's")
        if not self.prompt_format:
            return [messages]
        starts = [number for number, message in enumerate(messages) if not number or message["role"] == "system"]
        return [messages[start:end] for start, end in pairwise([*starts, len(messages)])]

    def _tokens(self, messages: list[Message], variables: dict[str, Any]) -> NDArray[np.int32]:
        tokenizer, is_megatron = self.tokenizer, bool(self.prompt_format)
        template = tokenizer.chat_template(variables["tools"] is not None)
        _, ids, mask = template.apply(messages, variables, with_mask=True, now=_TODAY, verbatim=is_megatron)
        assert mask is not None
        if not is_megatron and any("tool_calls" in message for message in messages):
            _check_tool_calls(messages, tokenizer.detokenize(list(compress(ids, mask))))
        if not is_megatron and messages[-1]["role"] == "assistant" and mask.any():
            last = np.flatnonzero(mask)[-1]
            first = np.flatnonzero(~mask[:last]).max(initial=-1) + 1
            if template.end_tokens.isdisjoint(ids[first : last + 1]):  # or the model would not learn to stop
                ids, mask = [*ids[: last + 1], tokenizer.chat_end_tokens[0]], np.append(mask[: last + 1], True)
        mask |= self.trains_on_all
        mask[:1] = False  # nothing predicts the first token
        tokens = np.array(ids, np.int32)
        return np.where(mask, tokens, ~tokens)

    def _line(self, fields: dict[str, Any]) -> list[NDArray[np.int32]]:
        if "messages" not in fields:
            raise InputError(f"there is no key 'messages' among {list(fields)[:20]!r:.200}")
        variables = get_field(fields, "chat_template_kwargs", dict[str, Any], "the line", {})
        for key in ("tools", "documents"):
            if isinstance(text := fields.get(key), str):  # as the `datasets` library stores a column of JSON
                with suppress(ValueError, RecursionError):
                    fields[key] = json.loads(text or "null")
            variables[key] = get_field(fields, key, list[Any], "the line", None) or None
        parts = [self._tokens(part, variables) for part in self._conversations(checked_messages(fields["messages"]))]
        if not any((tokens >= 0).any() for tokens in parts):
            raise InputError("there is nothing to train on: no assistant's turn is in the chat template's text")
        return parts

    def __call__(self, chunk: list[Record]) -> tuple[bytes, list[int]]:
        """Returns these lines' part of the cache file's tokens, and of its table."""
        tokens: list[bytes] = []
        table: list[int] = []
        for record in chunk:
            fields = parse_json_line(record.content, record.path, record.number)
            try:
                parts = self._line(fields)
            except InputError as error:
                raise InputError(f"{record.location}: {error}") from None
            for part in parts:
                tokens.append(part.tobytes())
                table += record.number, len(part), int(np.append(part >= 0, True).argmax())
        return b"".join(tokens), table


def _content_hash(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _cache_contents(path: str, content_hash: str, encoder: ConversationEncoder) -> Generator[bytes, None, None]:
    workers = min(os.path.getsize(path) // _BYTES_PER_WORKER + 1, len(os.sched_getaffinity(0)), _MAX_WORKERS)
    table, size, due = array("q"), 0, monotonic() + _REPORT_SECONDS
    with closing(encode(read_records([path], [], "jsonl"), encoder, workers)) as results:
        for tokens, rows in results:
            yield tokens
            size += len(tokens)
            table.fromlist(rows)
            if monotonic() >= due:
                print(f"> tokenizing {path}: line {table[-3]:,}", flush=True)
                due = monotonic() + _REPORT_SECONDS
    if not table:
        raise InputError(f"{path} has no conversations")
    if _content_hash(path) != content_hash:
        raise InputError(f"{path} changed while it was being tokenized")
    table.append(len(table) // 3)
    yield bytes(size % 8) + table.tobytes()


def _wait_for_builder(stack: ExitStack, cache: Path) -> None:
    """The first process to come holds a lock while it builds, and the others wait. If it fails, each tries for itself,
    as on a file system without locks."""
    cache.parent.mkdir(parents=True, exist_ok=True)
    lock = stack.enter_context(cache.with_suffix(".lock").open("a+b"))
    with suppress(OSError):
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            fcntl.lockf(lock, fcntl.LOCK_SH)


def _load_or_write(path: str, cache: Path, contents: Generator[bytes, None, None]) -> NDArray[np.uint8]:
    if cache.is_file():
        return map_file(cache)
    with exit_on_signals(), ExitStack() as stack:
        try:
            _wait_for_builder(stack, cache)
            atomic = None if cache.is_file() else stack.enter_context(AtomicFile(cache))
        except OSError as error:
            print(f"megac: the tokens of {path} are not cached; see --data-cache-path ({error})", file=sys.stderr)
            cache = Path(stack.enter_context(tempfile.TemporaryDirectory()), cache.name)
            atomic = stack.enter_context(AtomicFile(cache))
        if atomic:
            atomic.file.writelines(stack.enter_context(closing(contents)))
            with suppress(FileNotFoundError):  # another writer finished first, and deleted this one's file
                atomic.commit()
            delete_partial_files(cache)
        return map_file(cache)


class ConversationFile:
    """The tokenized conversations of a JSON Lines file. For each, `lines` has its line's number, `lengths` its number
    of tokens, and `first_trained` the place of the first that is trained, or its length."""

    def __init__(self, path: str, encoder: ConversationEncoder, cache_folder: FilePath | None = None) -> None:
        if not os.path.isfile(path):
            problem = "is not a regular file" if os.path.exists(path) else "does not exist"
            raise InputError(f"{path} {problem}: with --sft, the data is JSON Lines files of conversations")
        self.fingerprint = digest(content_hash := _content_hash(path), encoder.fingerprint)
        cache = Path(cache_folder or f"{path}.cache", f"{self.fingerprint}.conversations")
        self.path, content = path, _load_or_write(path, cache, _cache_contents(path, content_hash, encoder))
        words = content[: len(content) // 8 * 8].view(np.int64)
        count = words.item(-1) if len(words) else 0
        table = words[-1 - 3 * count : -1] if 0 < 3 * count < len(words) else np.zeros(3, np.int64)
        self.lines, self.lengths, self.first_trained = table.reshape(-1, 3).T
        self._starts = np.append(0, self.lengths.cumsum())
        if (self._starts[-1] + 1) // 2 != len(words) - len(table) - 1:
            raise InputError(f"{cache} is damaged: delete it, and it is made again")
        self._tokens = words.view(np.int32)

    def get(self, conversation: int) -> tuple[NDArray[np.int32], NDArray[np.bool_]]:
        """Returns its ids, and whether each is trained."""
        tokens = self._tokens[self._starts[conversation] : self._starts[conversation + 1]]
        return np.maximum(tokens, ~tokens), tokens >= 0
