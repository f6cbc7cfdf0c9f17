"""Shrinks a Megatron job to two steps of a tiny model on a few ranks. Its switches and kinds of layer all stay."""

import itertools
import math
from argparse import Namespace
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from megac import InputError
from megac.flags import parse_args

STEPS = 2
# The kinds of parallelism. When the ranks are too few for all that a job uses, the later ones go first.
_KINDS = {
    "cp": "--context-parallel-size",
    "ep": "--expert-model-parallel-size",
    "pp": "--pipeline-model-parallel-size",
    "tp": "--tensor-model-parallel-size",
    "etp": "--expert-tensor-parallel-size",
    "dp": None,
}
_HEAD, _HIDDEN = 16, 64
# Lowered to these where the job has the flag.
_AT_MOST = {
    "--num-query-groups": 2,
    "--num-experts": 8,
    "--moe-router-topk": 2,
    "--moe-router-num-groups": 2,
    "--moe-router-group-topk": 1,
    "--num-layers-per-virtual-pipeline-stage": 1,
    "--micro-batch-size": 2,
    "--eval-micro-batch-size": 1,
    "--make-vocab-size-divisible-by": 16,
    "--vocab-size": 256,
    "--padded-vocab-size": 256,
    "--max-position-embeddings": 32,
    "--lr-warmup-iters": 1,
    "--lr-decay-iters": 2 * STEPS,
    "--lr-wsd-decay-iters": STEPS,
    "--eval-interval": STEPS,
    "--save-retain-interval": STEPS,
    "--check-weight-hash-across-dp-replicas-interval": 1,
}
_WIDTHS = """--moe-ffn-hidden-size --moe-shared-expert-intermediate-size --moe-latent-size --q-lora-rank
    --kv-lora-rank"""
_HEAD_SIZES = "--kv-channels --qk-head-dim --qk-pos-emb-head-dim --v-head-dim"


class ShrunkJob(NamedTuple):
    flags: list[str]
    ranks: int
    dropped: list[str]  # the kinds of parallelism that did not fit


def _by_flag(words: Sequence[str]) -> dict[str, list[str]]:
    flags: dict[str, list[str]] = {}
    for word in words:
        if word.startswith("--"):
            name, has_value, value = word.partition("=")
            values = flags[name] = [value] if has_value else []
        else:
            values.append(word)
    return flags


def _layouts(args: Namespace, max_ranks: int) -> Iterator[tuple[dict[str, int], int, list[str]]]:
    """Yields sizes that fit, with their ranks and the kinds that they drop. The first drop the fewest."""
    sizes = {
        kind: getattr(args, (flag or "--data-parallel-size")[2:].replace("-", "_")) for kind, flag in _KINDS.items()
    }
    if not args.num_experts:
        sizes["etp"] = 1
    found = []
    for choice in itertools.product(*(sorted({1, min(size, 2), min(size, 4)}) for size in sizes.values())):
        layout = dict(zip(sizes, choice, strict=True))
        ranks = math.prod(layout[kind] for kind in ("tp", "pp", "cp", "dp"))
        is_lost = [layout[kind] == 1 < sizes[kind] for kind in sizes]
        if ranks <= max_ranks:
            found.append((sum(is_lost), is_lost, ranks, sum(choice), choice))
    for _, is_lost, ranks, _, choice in sorted(found):
        yield dict(zip(sizes, choice, strict=True)), ranks, list(itertools.compress(sizes, is_lost))


def _small_model(flags: dict[str, list[str]], args: Namespace) -> dict[str, object]:
    factor = 4 if args.fp8 and args.fp8_recipe == "blockwise" else 1  # each rank needs whole blocks of 128
    sizes: dict[str, object] = {
        name: min(int(flags[name][0]), most) for name, most in _AT_MOST.items() if name in flags
    }
    sizes |= {name: _HIDDEN * factor for name in _WIDTHS.split() if name in flags}
    sizes |= {name: _HEAD * factor for name in _HEAD_SIZES.split() if name in flags or args.multi_latent_attention}
    sizes |= {"--hidden-size": _HIDDEN * factor, "--ffn-hidden-size": 2 * _HIDDEN * factor, "--seq-length": 32}
    sizes |= {"--num-attention-heads": 4} | ({"--window-size": "7,0"} if args.window_size else {})
    if "M" in (args.hybrid_layer_pattern or ""):
        sizes |= {"--mamba-num-heads": 8, "--mamba-num-groups": 2}
        sizes |= {"--mamba-head-dim": _HEAD * factor, "--mamba-state-dim": _HEAD}
    return sizes


def _short_run(flags: dict[str, list[str]], args: Namespace, batch: int) -> dict[str, object]:
    in_samples = {"--train-samples": STEPS, "--lr-warmup-samples": 1, "--lr-decay-samples": 2 * STEPS}
    in_samples |= {"--lr-wsd-decay-samples": STEPS, "--eval-global-batch-size": 2}
    given = {name for name, values in flags.items() if values != ["0"]}
    run: dict[str, object] = {name: steps * batch for name, steps in in_samples.items() if name in given}
    run["--eval-iters"] = min(args.eval_iters, 1)
    run |= {} if args.train_samples else {"--train-iters": STEPS}
    if args.step_batch_size_schedule:
        run |= {"--step-batch-size-schedule": f"0:{batch} {32 * batch}:{2 * batch}", "--train-samples": 3 * batch}
    elif args.rampup_batch_size:
        run |= {"--rampup-batch-size": [batch] * 3, "--global-batch-size": 2 * batch, "--train-samples": 3 * batch}
    else:
        run["--global-batch-size"] = batch
    run |= {"--initial-loss-scale": 128} if args.fp16 else {}  # the default overflows in the first steps
    return run | {"--log-interval": 1, "--save-interval": STEPS, "--distributed-timeout-minutes": 3, "--device": "cpu"}


def shrink(words: Sequence[str], args: Namespace, max_ranks: int) -> ShrunkJob:
    """`args` are the parsed `words`. The layers are cut to 4 unless a pattern or a layout needs them all."""
    flags, first_error = _by_flag(words), None
    for (layout, ranks, dropped), layers in itertools.product(_layouts(args, max_ranks), (4, args.num_layers)):
        batch = min(args.micro_batch_size, 2) * layout["dp"] * max(layout["pp"], 2)
        changes = _small_model(flags, args) | _short_run(flags, args, batch) | {"--num-layers": layers}
        changes |= {flag: layout[kind] for kind, flag in _KINDS.items() if flag in flags}
        changes |= {_KINDS["etp"]: layout["etp"]} if args.num_experts else {}
        if "--hierarchical-context-parallel-sizes" in flags:
            changes["--hierarchical-context-parallel-sizes"] = [min(layout["cp"], 2), max(layout["cp"] // 2, 1)]
        merged = flags | {name: value if isinstance(value, list) else [value] for name, value in changes.items()}
        shrunk = [str(word) for name, values in merged.items() for word in (name, *values)]
        try:
            parse_args(shrunk, world_size=ranks)
        except InputError as error:
            first_error = first_error or error
        else:
            return ShrunkJob(shrunk, ranks, dropped)
    raise InputError(f"it cannot be shrunk: {first_error}")
