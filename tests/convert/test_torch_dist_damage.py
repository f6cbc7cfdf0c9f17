"""A cut, damaged or foreign torch_dist checkpoint gets a clear error, and leaves nothing behind."""

import os
import shutil
from collections import Counter

import pytest
from support.checkpoints import assert_same_tensors, edit_json, tensors_in
from support.faults import ODD_VALUES, damaged
from support.torch_dist import buckets, flattened, model_space, write
from support.torch_files import Call, dumps, saved

import megac
from megac.convert.importing import import_model
from megac.model import ModelConfig
from megac.model.models import build_model

SIZES = {"num_layers": 1, "hidden_size": 8, "num_attention_heads": 2, "ffn_hidden_size": 8, "padded_vocab_size": 8}
SIZES |= {"position_embedding_type": "rope", "normalization": "RMSNorm", "add_bias_linear": False}
ARGS = SIZES | {
    "swiglu": True,
    "consumed_train_samples": 4,
    "global_batch_size": 4,
    "train_iters": 2,
    "optimizer": "sgd",
}
CONFIG = ModelConfig(**SIZES, vocab_size=8, gate="first")
KEY = "embedding.word_embeddings.weight"


@pytest.fixture
def weights(rng):
    return {name: rng.normal(size=p.whole_shape).astype("f") for name, p in build_model(CONFIG).named_parameters()}


@pytest.fixture
def folder(tmp_path, weights):
    return write(tmp_path / "theirs", model_space(weights, CONFIG, 2), ARGS, common_file=True)


def assert_refused(folder, message):
    with pytest.raises(megac.InputError, match=message):
        import_model(str(folder), folder.parent / "ours")
    assert not (folder.parent / "ours").exists()


@pytest.mark.parametrize(
    "file, cut, missing",
    [
        ("__1_0.distcp", "is truncated: it has .* bytes, and .*weight ends at", "is missing"),
        (".metadata", "is truncated or damaged", "is missing: it is a hidden file"),
        ("common.pt", "is truncated or damaged", "is missing"),
        ("metadata.json", "", "is missing: the save did not finish"),
    ],
)
def test_a_cut_or_missing_file_is_named(folder, file, cut, missing):
    os.truncate(folder / file, (folder / file).stat().st_size - 9)
    assert_refused(folder, f"{file}.*{cut}")
    (folder / file).unlink()
    assert_refused(folder, f"{file} {missing}")


def test_a_changed_weight_is_noticed(folder, weights):
    data = (folder / "__1_0.distcp").read_bytes()
    (folder / "__1_0.distcp").write_bytes(data.replace(weights[KEY][-1].tobytes(), bytes(32)))
    assert_refused(folder, f"__1_0.distcp is truncated or damaged, in {KEY}")


def test_other_writers_are_named(folder):
    (folder / "common.pt").write_bytes(saved({"checkpoint_version": 3.0}))
    assert_refused(folder, "not a checkpoint of Megatron-LM's training loop: it holds no args")
    edit_json(folder / "metadata.json", sharded_backend="zarr")
    assert_refused(folder, "sharded_backend is 'zarr', and only 'torch_dist'")


@pytest.mark.parametrize("file, encode", [(".metadata", dumps), ("common.pt", saved)])
def test_a_file_cannot_run_code(folder, tmp_path, file, encode):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (folder / file).write_bytes(encode(MakesFolder()))
    assert_refused(folder, r"asks for posix\.mkdir")
    assert not (tmp_path / "ran").exists()


def first_place(index):
    return next(iter(index["storage_data"].values())).state


def entry(index):
    return index["state_dict_metadata"][KEY].state


@pytest.mark.parametrize(
    "edit, message",
    [
        (lambda index: entry(index)["chunks"].pop(), "overlap or leave a gap"),
        (lambda index: entry(index)["chunks"].append(entry(index)["chunks"][0]), "overlap or leave a gap"),
        (lambda index: entry(index).update(size=(2**40, 8)), "overlap or leave a gap"),
        (lambda index: index["state_dict_metadata"].pop(KEY), f"lacks the tensor {KEY}"),
        (lambda index: index["storage_data"].popitem(), "does not say where a chunk of .* is"),
        (lambda index: first_place(index).update(relative_path="../x"), "is not a plain file name"),
        (lambda index: first_place(index).update(transform_descriptors=["zstd"]), "is compressed"),
        (lambda index: first_place(index).update(length=200), f"__0_0.distcp .*{KEY}"),
    ],
)
def test_a_wrong_index_is_refused(tmp_path, weights, edit, message):
    assert_refused(write(tmp_path, model_space(weights, CONFIG, 2), ARGS, common_file=True, edit=edit), message)


def odd_field(index, rng):
    """Gives one field, somewhere in the index, a wrong value or another field's."""
    calls = [*index["state_dict_metadata"].values(), *index["storage_data"], *index["storage_data"].values()]
    calls += [chunk for call in calls if call.state for chunk in call.state.get("chunks", ())]
    states = [call.state for call in calls if call.state]
    state = states[rng.integers(len(states))]
    key = list(state)[rng.integers(len(state))]
    size = Call("torch.Size", tuple(rng.choice([0, 1, 2, 4, 8, 2**40], rng.integers(5)).tolist()))
    others = [each[key] for each in states if key in each]
    state[key] = [ODD_VALUES[rng.integers(len(ODD_VALUES))], size, others[rng.integers(len(others))]][rng.integers(3)]


@pytest.mark.parametrize("rounds", [6, pytest.param(300, marks=pytest.mark.long)])
@pytest.mark.parametrize("form", ["buckets", "flattened"])
@pytest.mark.parametrize("file", [".metadata", "__0_0.distcp", "__1_0.distcp", "common.pt", "a field of the index"])
def test_damaged_files_are_read_or_refused(tmp_path, rng, weights, file, form, rounds, tally):
    """The tensors have checksums, so after damage to them an import that succeeds has the right values."""
    momenta = {name: -value for name, value in weights.items()}
    pieces = model_space(weights, CONFIG, 2)
    for state, tensors in (("param", weights), ("momentum_buffer", momenta)):
        whole = model_space(tensors, CONFIG, 2, f"optimizer.state.{state}.")
        pieces += buckets(tensors, CONFIG, 2, state, stages=1) if form == "buckets" else flattened(whole)
    expected = weights | {f"exp_avg/{name}": value for name, value in momenta.items()}
    folder, outcomes = write(tmp_path / "theirs", pieces, ARGS, common_file=True, iteration=1), Counter()
    data = (folder / file).read_bytes() if "." in file else None
    for _ in range(rounds):
        if data:
            (folder / file).write_bytes(damaged(data, rng))
        else:
            shutil.rmtree(folder)
            write(folder.parent, pieces, ARGS, common_file=True, iteration=1, edit=lambda index: odd_field(index, rng))
        try:
            run = import_model(str(folder), tmp_path / "ours").run
        except megac.InputError:
            assert not (tmp_path / "ours").exists()
            outcomes["refused"] += 1
            continue
        megac.load(tmp_path / "ours")
        if file.endswith(".distcp"):
            assert_same_tensors(tensors_in(tmp_path / "ours"), expected if run.optimizer else weights)
        shutil.rmtree(tmp_path / "ours")
        outcomes["read"] += 1
    tally(outcomes)
