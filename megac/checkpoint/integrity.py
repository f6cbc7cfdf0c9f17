"""SHA-256 checksums of a checkpoint's files, which its manifest holds if the save asked for them."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from megac import mpu
from megac.checkpoint.directories import MANIFEST
from megac.checkpoint.tensor_files import file_in
from megac.core.textfiles import FilePath, read_json_object
from megac.core.typed_json import get_field
from megac.distributed.comm import run_on_all_ranks, run_on_rank_0
from megac.errors import InputError

KEY = "sha256"  # in the manifest


def _hash_files(folder: Path, names: Sequence[str]) -> dict[str, str]:
    """The ranks share the reading."""
    world = mpu.get_world_group()

    def of_file(name: str) -> str:
        with (folder / name).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    by_rank = run_on_all_ranks(lambda: {name: of_file(name) for name in names[world.rank :: world.size]})
    return dict(sorted(item for hashes in by_rank for item in hashes.items()))


def checksums(data: Path, manifest: Mapping[str, Any]) -> dict[str, str]:
    """Covers the files in the data folder, and the manifest's other entries. Every rank must call this."""
    names = run_on_rank_0(lambda: [str(path.relative_to(data)) for path in data.rglob("*") if path.is_file()])
    entries = {key: value for key, value in manifest.items() if key not in (KEY, "format", "data")}
    return _hash_files(data, names) | {
        MANIFEST: hashlib.sha256(json.dumps(entries, sort_keys=True).encode()).hexdigest()
    }


def verify(folder: FilePath) -> bool:
    """Raises if an iteration's folder differs from its checksums, and returns whether it has any. Every rank must call
    this."""
    manifest = read_json_object(path := Path(folder, MANIFEST))
    if (saved := get_field(manifest, KEY, dict[str, str] | None, path, None)) is None:
        return False
    found = checksums(file_in(path.parent, get_field(manifest, "data", str, path), path), manifest)
    if damaged := [name for name in saved if found.get(name) != saved[name]]:
        names = ", ".join(name + " (missing)" * (name not in found) for name in damaged[:8])
        raise InputError(
            f"{folder} is damaged: {len(damaged)} of its files fail their SHA-256 check: {names}. "
            "--ckpt-step loads an earlier checkpoint"
        )
    return True
