"""Seeded damage to each kind of file: it is read, or refused with an InputError, and leaves nothing behind."""

import json
import shutil
import zipfile
from collections import Counter
from pathlib import Path

import pytest
from support.faults import damaged, with_odd_value

import megac
from megac.convert.exporting import export_model
from megac.convert.importing import import_model

DATA = Path(__file__).parents[1] / "data"
SHARD = "iter_0000060/mp_rank_00_000/model_optim_rng.pt"
PICKLE = "model_optim_rng/data.pkl"


def in_bytes(path, data, rng):
    path.write_bytes(damaged(data, rng))


def in_header(path, data, rng):
    end = 8 + int.from_bytes(data[:8], "little")
    path.write_bytes(damaged(data[:end], rng) + data[end:])


def in_values(path, data, rng):
    path.write_text(json.dumps(with_odd_value(json.loads(data), rng)))


def in_zip_directory(path, data, rng):
    start = data.index(b"PK\1\2")
    path.write_bytes(data[:start] + damaged(data[start:], rng))


def in_pickle(path, data, rng):
    """Rewrites the zip with a matching checksum, so that the damage reaches the unpickler."""
    path.write_bytes(data)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    text = bytearray(members[PICKLE])
    text[rng.integers(len(text))] = rng.integers(256)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (members | {PICKLE: damaged(text, rng) if rng.random() < 0.3 else text}).items():
            archive.writestr(name, bytes(content))


def resume_and_export(source, destination):
    saved, model = megac.checkpoint.find(source), megac.load(source)
    saved.tokenizer()
    saved.load_optimizer(megac.optim.AdamW(model))
    export_model(saved, destination)


def import_and_load(source, destination):
    import_model(str(source), destination)
    megac.load(destination)


CASES = [
    ("checkpoint_format_1", "iter_0000003/checkpoint.json", in_bytes, resume_and_export),
    ("checkpoint_format_1", "iter_0000003/checkpoint.json", in_values, resume_and_export),
    ("checkpoint_format_1", "iter_0000003/data-1/weights-00000.safetensors", in_header, resume_and_export),
    ("huggingface/gpt2", "config.json", in_values, import_and_load),
    ("huggingface/llama", "config.json", in_values, import_and_load),
    ("huggingface/mamba2", "config.json", in_values, import_and_load),
    ("huggingface/nemotron_h", "config.json", in_values, import_and_load),
    ("huggingface/llama", "model.safetensors", in_header, import_and_load),
    ("megatron/tiny_llama_ckpt", SHARD, in_bytes, import_and_load),
    ("megatron/tiny_llama_ckpt", SHARD, in_zip_directory, import_and_load),
    ("megatron/tiny_llama_ckpt", SHARD, in_pickle, import_and_load),
]


@pytest.mark.parametrize("rounds", [8, pytest.param(600, marks=pytest.mark.long)])
@pytest.mark.parametrize("folder, file, damage, use", CASES)
def test_damaged_files_are_read_or_refused(tmp_path, rng, folder, file, damage, use, rounds, tally):
    source, destination = shutil.copytree(DATA / folder, tmp_path / "source"), tmp_path / "destination"
    data, outcomes = (source / file).read_bytes(), Counter()
    for _ in range(rounds):
        damage(source / file, data, rng)
        try:
            use(source, destination)
            shutil.rmtree(destination)
            outcomes["read"] += 1
        except megac.InputError:
            assert not destination.exists()
            outcomes["refused"] += 1
    tally(outcomes)
