"""Show what a job will need, with no GPU: megac plan {gpt,glm,mamba} FLAGS."""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Sequence
from dataclasses import asdict

from megac.errors import InputError
from megac.flags import parse_args
from megac.flags.types import pos_float, pos_int
from megac.training.dry_run import AXES, count_parameters
from megac.training.plan import USABLE, Plan, layers_by_stage, layouts_that_fit, plan_of

GIB = 2**30
MOST_RANKS = 65536
_DEFAULTS: dict[str, dict[str, object]] = {
    "gpt": {"tokenizer_type": "GPT2BPETokenizer"},
    "glm": {"tokenizer_type": "IceTokenizer", "glm": True},
    "mamba": {"tokenizer_type": "GPT2BPETokenizer", "hybrid_stack": True},
}
_SENT = [f"{axis} GiB" for axis in AXES.values()]


def _parser() -> ArgumentParser:
    description = "Takes the job's own flags too. It reads no data, and --vocab-size can stand for a tokenizer."
    parser = ArgumentParser("megac plan", description=description, allow_abbrev=False)
    parser.add_argument("family", choices=_DEFAULTS)
    parser.add_argument("--world-size", type=pos_int, metavar="N", help="ranks in all; by default tensor x pipeline")
    parser.add_argument("--card-gib", type=pos_float, metavar="N", help="also list the layouts that fit such a card")
    parser.add_argument(
        "--cards-per-node", type=pos_int, default=8, metavar="N", help="the largest tensor group to try"
    )
    parser.add_argument("--json", action="store_true", help="print JSON, with sizes in bytes")
    return parser


def _least_world(flags: Sequence[str]) -> int:
    parser = ArgumentParser("megac plan", add_help=False, allow_abbrev=False)
    parser.add_argument("--tensor-model-parallel-size", dest="tensor", type=pos_int, default=1)
    parser.add_argument("--pipeline-model-parallel-size", dest="pipeline", type=pos_int, default=1)
    sizes = parser.parse_known_args(flags)[0]
    return sizes.tensor * sizes.pipeline


def _table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [head, *([f"{x / GIB:.2f}" if isinstance(x, float) else str(x) for x in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in cells)


def _print_job(args: Namespace, plan: Plan, parameters: int) -> None:
    print(f"{parameters:,} parameters in {args.params_dtype.name}, ZeRO stage {plan.zero_stage}")
    print(f"{args.world_size} ranks: {plan.tensor} tensor x {plan.pipeline} pipeline x {plan.data} data")
    print(f"Micro-batches a step: {plan.micro_batches}. Pipeline bubble: {plan.bubble:.1%}\n")
    print("One rank of each stage, and what it sends in a step:")
    layers = layers_by_stage(args)
    rows = (
        (
            *(stage, sum(map(len, layers[stage :: plan.pipeline])), f"{needs.parameters:,}"),
            *map(float, (needs.state, needs.peak, *needs.sent.values())),
        )
        for stage, needs in plan.stages.items()
    )
    print(_table(["stage", "layers", "parameters", "state GiB", "peak GiB", *_SENT], rows), flush=True)


def _print_layouts(plan: Plan, found: list[Plan], card_gib: float) -> None:
    verdict = "fits" if plan.peak <= card_gib * GIB * USABLE else "does not fit"
    print(f"\nThis layout {verdict} in {USABLE:.0%} of a card of {card_gib:g} GiB.", end=" ")
    if not found:
        print("None of those tried does: add ranks, or lower --micro-batch-size.")
        return
    print("These do, with the largest figure of any rank:")
    rows = (
        (
            *(one.tensor, one.pipeline, one.data, one.zero_stage, "yes" if one.recompute else "no"),
            *(f"{one.bubble:.1%}", float(one.peak)),
            *(float(max(needs.sent[axis] for needs in one.stages.values())) for axis in AXES.values()),
        )
        for one in found
    )
    print(_table(["tensor", "pipeline", "data", "ZeRO", "recompute", "bubble", "peak GiB", *_SENT], rows))


def main(argv: Sequence[str]) -> None:
    own, flags = _parser().parse_known_args(argv)
    if (ranks := own.world_size or _least_world(flags)) > MOST_RANKS:
        raise InputError(f"a plan covers at most {MOST_RANKS} ranks, not {ranks}")
    args = parse_args(flags, args_defaults=_DEFAULTS[own.family], world_size=ranks)
    plan, parameters = plan_of(args), count_parameters(args)
    if not own.json:
        _print_job(args, plan, parameters)
    found = list(layouts_that_fit(args, own.card_gib * GIB, own.cards_per_node)) if own.card_gib else []
    if own.json:
        print(json.dumps({"parameters": parameters, "job": asdict(plan), "layouts": list(map(asdict, found))}))
    elif own.card_gib:
        _print_layouts(plan, found, own.card_gib)
