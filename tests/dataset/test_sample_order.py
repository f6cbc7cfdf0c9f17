"""Samples, samplers and masks, against what Megatron-LM computed."""

import hashlib
import json
from argparse import Namespace
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

from megac import InputError
from megac.data.gpt_dataset import BlendedMegatronDatasetBuilder, GPTDataset, config_from_args
from megac.data.loader import batches
from megac.tokenizer import NullTokenizer
from megac.utils import get_batch_on_this_tp_rank, get_ltor_masks_and_position_ids

RECORDED = Path(__file__).parents[1] / "data" / "megatron"


def recorded(name):
    return json.loads((RECORDED / f"{name}.json").read_text())


@pytest.mark.parametrize("case", [c for c in recorded("gpt_dataset") if "2026" in c["eras"]], ids=lambda c: c["name"])
def test_samples_are_megatrons(case, tmp_path, monkeypatch):
    monkeypatch.chdir(RECORDED)
    args = Namespace(**case["config"], data_cache_path=tmp_path)
    config = config_from_args(args, NullTokenizer(args.eod + 1))
    for _ in ("built", "from the cache"):
        datasets = BlendedMegatronDatasetBuilder(GPTDataset, args.num_samples, lambda: True, config).build()
        for dataset, expected in zip(datasets, case["splits"].values(), strict=True):
            if expected is None:
                assert dataset is None
                continue
            texts = np.array([item["text"] for item in dataset], "<i8")
            assert len(texts) == expected["length"]
            assert hashlib.sha256(texts.tobytes()).hexdigest() == expected["sha256_all"]
            for name in {"document_index", "shuffle_index", "dataset_index", "dataset_sample_index"} & set(expected):
                assert getattr(dataset, name)[: len(expected[name])].tolist() == expected[name]
            if "first_visible_key" in expected:
                batch = get_batch_on_this_tp_rank(batches(dataset, micro_batch_size=len(expected["samples"])))
                assert batch["tokens"].tolist() == [text[:-1] for text in expected["samples"]]
                assert batch["labels"].tolist() == [text[1:] for text in expected["samples"]]
                assert batch["position_ids"].tolist() == expected["position_ids"]
                assert batch["loss_mask"].tolist() == expected["loss_mask"]
                assert batch["attention_mask"].numpy()[:, 0].argmin(axis=2).tolist() == expected["first_visible_key"]


@pytest.mark.parametrize("case", recorded("sampler"), ids=lambda c: f"{c['kind']}-{c['consumed_samples']}")
def test_samplers_are_megatrons(case):
    for rank in range(case["dp"]):
        expected = [batch for epoch in case["passes"] for batch in epoch[rank]]
        stream = batches(
            range(case["total_samples"]),
            kind=case["kind"].partition("_")[0],
            consumed_samples=case["consumed_samples"],
            micro_batch_size=case["micro_batch_size"],
            data_rank=rank,
            data_size=case["dp"],
            sharding=case["kind"] != "cyclic_no_sharding",
        )
        assert [batch.tolist() for batch in islice(stream, len(expected))] == expected
        if case["kind"] == "single":
            with pytest.raises(InputError, match="run out"):
                next(stream)


@pytest.mark.parametrize("case", recorded("ltor_masks")["cases"])
def test_masks_are_megatrons(case):
    flags = [case[name] for name in ("reset_position_ids", "reset_attention_mask", "eod_mask_loss")]
    mask, loss_mask, positions = get_ltor_masks_and_position_ids(recorded("ltor_masks")["tokens"], 0, *flags)
    assert mask.numpy().tolist() == case["attention_mask"]
    assert (loss_mask.dtype, loss_mask.tolist()) == (np.float32, case["loss_mask"])
    assert (positions.dtype, positions.tolist()) == (np.int64, case["position_ids"])
