"""Names on the Hugging Face Hub, which stand in for local folders."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path

from megac.errors import InputError


def is_hub_name(text: str) -> bool:
    """A path within an existing folder is not one, so that a mistyped path does not fetch a stranger's files."""
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", text)) and not Path(text.partition("/")[0]).exists()


@contextmanager
def downloading(name: str, what: str) -> Iterator[None]:
    """Reports a failed download in one line."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the errors of the hub and of its HTTP client have no common base class
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"{name} is not a folder, and could not be downloaded as {what}: {reason}") from None


def download(name: str, patterns: Sequence[str], last: Sequence[str]) -> Path:
    """Fetches the files that match, and returns their folder in the Hub's cache.

    Files named in `last` come last, so a cache that has one holds a whole download, which serves without a network.
    """
    import huggingface_hub

    try:
        info = huggingface_hub.model_info(name)
    except Exception:
        for file in last:
            if isinstance(cached := huggingface_hub.try_to_load_from_cache(name, file), str):
                return Path(cached).parent
        raise
    files = [each.rfilename for each in info.siblings or () if any(fnmatchcase(each.rfilename, p) for p in patterns)]
    if not set(files) & set(last):
        raise InputError(f"{name} on the Hub has none of {', '.join(last)}")
    for file in sorted(files, key=last.__contains__):
        path = huggingface_hub.hf_hub_download(name, file)
    return Path(path).parent
