"""Show what a job will need, with no GPU: megac plan {gpt,glm,mamba} FLAGS."""

import json
import math
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Sequence
from dataclasses import asdict

from megac.errors import InputError
from megac.flags import parse_args
from megac.flags.types import pos_float, pos_int
from megac.training.dry_run import REPORTED_GROUPS, count_parameters
from megac.training.plan import USABLE_MEMORY, Plan, layers_by_stage, layouts_that_fit, plan_layout

GIB = 2**30
MAX_RANKS = 65536
_DEFAULTS: dict[str, dict[str, object]] = {
    "gpt": {"tokenizer_type": "GPT2BPETokenizer"},
    "glm": {"tokenizer_type": "IceTokenizer", "glm": True},
    "mamba": {"tokenizer_type": "GPT2BPETokenizer", "hybrid_stack": True},
}


def _parser() -> ArgumentParser:
    description = "Takes the job's own flags too. It reads no data, and --vocab-size can stand for a tokenizer."
    parser = ArgumentParser("megac plan", description=description, allow_abbrev=False)
    parser.add_argument("family", choices=_DEFAULTS)
    parser.add_argument(
        "--world-size", type=pos_int, metavar="N", help="the number of ranks; default the fewest that the sizes allow"
    )
    parser.add_argument(
        "--card-gib", type=pos_float, metavar="N", help="also list the layouts that fit a GPU with this much memory"
    )
    parser.add_argument(
        "--cards-per-node", type=pos_int, default=8, metavar="N", help="GPUs in a node, which limits the TP size"
    )
    parser.add_argument("--json", action="store_true", help="print JSON, with sizes in bytes")
    return parser


def _smallest_world_size(flags: Sequence[str]) -> int:
    parser = ArgumentParser("megac plan", add_help=False, allow_abbrev=False)
    parser.add_argument("--tensor-model-parallel-size", dest="tensor", type=pos_int, default=1)
    parser.add_argument("--context-parallel-size", dest="context", type=pos_int, default=1)
    parser.add_argument("--pipeline-model-parallel-size", dest="pipeline", type=pos_int, default=1)
    parser.add_argument("--expert-model-parallel-size", dest="expert", type=pos_int, default=1)
    parser.add_argument("--expert-tensor-parallel-size", dest="expert_tensor", type=pos_int)
    sizes = parser.parse_known_args(flags)[0]
    return math.lcm(sizes.tensor * sizes.context, sizes.expert * (sizes.expert_tensor or sizes.tensor)) * sizes.pipeline


def _axes(args: Namespace, plans: Sequence[Plan]) -> list[str]:
    is_used = {"context": any(plan.context > 1 for plan in plans), "expert": args.model_config.num_experts}
    return [axis for axis in REPORTED_GROUPS if is_used.get(axis, True)]


def _table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [head, *([f"{x / GIB:.2f}" if isinstance(x, float) else str(x) for x in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in cells)


def _print_job(args: Namespace, plan: Plan, parameters: int) -> None:
    print(f"{parameters:,} parameters in {args.params_dtype.name}, ZeRO stage {plan.zero_stage}")
    context = f"{plan.context} context x " * (plan.context > 1)
    print(f"{args.world_size} ranks: {plan.tensor} tensor x {context}{plan.pipeline} pipeline x {plan.data} data")
    if args.model_config.num_experts:
        replicas = args.world_size // (plan.expert_tensor * plan.expert * plan.pipeline)
        print(f"Experts in each stage: {plan.expert_tensor} tensor x {plan.expert} expert x {replicas} data")
    print(f"Micro-batches a step: {plan.micro_batches}. Pipeline bubble: {plan.bubble:.1%}\n")
    print("One rank of each stage, and what it sends in a step:")
    layers, axes = layers_by_stage(args), _axes(args, [plan])
    rows = (
        (
            *(stage, sum(map(len, layers[stage :: plan.pipeline])), f"{estimate.parameters:,}"),
            *map(float, (estimate.state, estimate.peak, *(estimate.sent[axis] for axis in axes))),
        )
        for stage, estimate in plan.stages.items()
    )
    head = ["stage", "layers", "parameters", "state GiB", "peak GiB", *(f"{axis} GiB" for axis in axes)]
    print(_table(head, rows), flush=True)


def _print_layouts(plan: Plan, found: list[Plan], card_gib: float, axes: list[str]) -> None:
    verdict = "fits" if plan.peak <= card_gib * GIB * USABLE_MEMORY else "does not fit"
    print(f"\nThis layout {verdict} in {USABLE_MEMORY:.0%} of a GPU of {card_gib:g} GiB.", end=" ")
    if not found:
        print("None of those tried does: add ranks, or lower --micro-batch-size.")
        return
    print("These do, with the largest figure of any rank:")
    rows = (
        (
            *(*(getattr(layout, axis) for axis in axes), layout.zero_stage, "yes" if layout.recompute else "no"),
            *(f"{layout.bubble:.1%}", float(layout.peak)),
            *(float(max(estimate.sent[axis] for estimate in layout.stages.values())) for axis in axes),
        )
        for layout in found
    )
    print(_table([*axes, "ZeRO", "recompute", "bubble", "peak GiB", *(f"{axis} GiB" for axis in axes)], rows))


def main(argv: Sequence[str]) -> None:
    options, flags = _parser().parse_known_args(argv)
    if (ranks := options.world_size or _smallest_world_size(flags)) > MAX_RANKS:
        raise InputError(f"a plan covers at most {MAX_RANKS} ranks, not {ranks}")
    args = parse_args(flags, args_defaults=_DEFAULTS[options.family], world_size=ranks)
    plan, parameters = plan_layout(args), count_parameters(args)
    if not options.json:
        _print_job(args, plan, parameters)
    found = list(layouts_that_fit(args, options.card_gib * GIB, options.cards_per_node)) if options.card_gib else []
    if options.json:
        print(json.dumps({"parameters": parameters, "job": asdict(plan), "layouts": list(map(asdict, found))}))
    elif options.card_gib:
        _print_layouts(plan, found, options.card_gib, _axes(args, found))
