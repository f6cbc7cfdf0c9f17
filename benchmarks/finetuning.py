"""Fine-tunes SmolLM2-135M-Instruct on conversations of mixed length, whole and with LoRA, beside transformers.

Both sides run on the CPU from the same weights, and alternate step by step, with the same conversations in each step.
Speed is against the fastest of the tuned peers. Their allocator never returns memory, so memory is against a short run
of that peer without that tuning.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median
from typing import Any

import numpy as np
import report
from finetuning_job import BATCHINGS, DTYPES, LEARNING_RATES, MODEL, RANK
from sides import KEEPS_FREED_MEMORY, PEER_PYTHON, Side, run_in_lockstep, run_side, tuned_environment

from megac.data.sft_dataset import build_sft_datasets
from megac.flags import parse_args

SPEED_TARGET, MEMORY_TARGET = 1.4, 0.6
LOSS_TOLERANCES = {"float32": 1e-4, "bfloat16": 2e-2}
TITLES = {"whole": "Whole", "lora": f"LoRA, rank {RANK}, all linear layers"}
PEERS = [f"{batching}{mode}" for batching in BATCHINGS for mode in ("", "+compiled")]


def write_conversations(path: Path, count: int = 200) -> None:
    """One to three exchanges each, cut from Python's reference manual. The turns' lengths are log-normal."""
    words, rng = " ".join(topics.values()).split(), np.random.default_rng(0)

    def turn(role: str, typical_words: int) -> dict[str, str]:
        start, length = rng.integers(len(words) - 1000), 1 + int(typical_words * rng.lognormal(0, 0.7))
        return {"role": role, "content": " ".join(words[start : start + length])}

    with path.open("w") as file:
        for _ in range(count):
            turns = [each for _ in range(rng.integers(1, 4)) for each in (turn("user", 14), turn("assistant", 40))]
            print(json.dumps({"messages": turns}), file=file)


def write_samples(folder: Path, length: int, count: int) -> dict[str, Any]:
    """Tokenizes, shuffles and packs as --sft does."""
    write_conversations(folder / "chat.jsonl")
    flags = ["--sft", "--data-path", folder / "chat.jsonl", "--pretrained-checkpoint", folder / "base"]
    args = parse_args([*flags, "--use-checkpoint-args", "--seq-length", length, "--micro-batch-size", 1])
    with redirect_stdout(sys.stderr):
        dataset = build_sft_datasets(args, [count, 0, 0])[0]
    arrays = {key: np.stack([dataset[number][key] for number in range(count)]) for key in dataset[0]}
    np.savez(folder / "samples.npz", **arrays)
    return arrays


def peer_flags(peer: str) -> list[str]:
    return ["--batching", peer.removesuffix("+compiled"), *["--compiled"] * peer.endswith("+compiled")]


def peer_blas() -> dict[str, str]:
    """PyTorch's own BLAS, MKL, is the faster on Intel's processors, and OpenBLAS on AMD's."""
    tuned = tuned_environment() if "AuthenticAMD" in Path("/proc/cpuinfo").read_text() else None
    return {"LD_PRELOAD": tuned["LD_PRELOAD"]} if tuned else {}


def compare(mode: str, folder: Path, args: argparse.Namespace) -> tuple[dict[str, dict[str, Any]], str, int]:
    """Returns each side's results, the fastest peer, and its peak memory with the default allocator."""
    job, blas = (folder / "samples.npz", "--dtype", args.dtype), peer_blas()
    script = PEER_PYTHON, "finetuning_peft.py", mode, args.model, *job
    sides = {"megac": Side(sys.executable, "finetuning_megac.py", mode, folder / "base", *job, "--lockstep")}
    sides |= {peer: Side(*script, "--lockstep", *peer_flags(peer), **blas, **KEEPS_FREED_MEMORY) for peer in args.peers}
    with ExitStack() as cleanup:
        run_in_lockstep(list(sides.values()), cleanup)
        runs = {name: side.result() for name, side in sides.items()}
    fastest = min(args.peers, key=lambda peer: median(runs[peer]["step_seconds"]))
    return runs, fastest, run_side(*script, "--steps", 1, *peer_flags(fastest), **blas)["peak_bytes"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--modes", nargs="+", choices=LEARNING_RATES, default=list(LEARNING_RATES))
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=["varlen"])
    parser.add_argument("--dtype", choices=DTYPES, default="float32")
    parser.add_argument("--steps", type=int, default=5, help="timed steps")
    parser.add_argument("--seq-length", type=int, default=1024, help="a step is one packed sample of this length")
    parser.add_argument("--model", default=MODEL, help="a Llama's name or folder")
    args, ratios, details, disagreements = parser.parse_args(), [], [], []
    if args.dtype == "bfloat16":
        report.need_bf16_instructions()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        subprocess.run(
            [sys.executable, "-m", "megac", "import", args.model, folder / "base"], stdout=sys.stderr, check=True
        )
        arrays = write_samples(folder, args.seq_length, args.steps + 1)
        tokens = arrays["attention_mask"][1:].sum(1)
        for mode in args.modes:
            runs, fastest, peer_bytes = compare(mode, folder, args)
            ours = runs["megac"]
            speed = report.estimate(np.divide(runs[fastest]["step_seconds"], ours["step_seconds"]))
            memory = f"**{ours['peak_bytes'] / peer_bytes:.2f}x** of {peer_bytes / 2**20:,.0f} MiB"
            ratios.append([TITLES[mode], fastest, f"{speed:.2f}", memory])
            for side, run in runs.items():
                gap = np.abs(np.subtract(run["losses"], ours["losses"])).max()
                figures = f"{median(tokens / run['step_seconds']):,.0f}", f"{run['peak_bytes'] / 2**20:,.0f}"
                details.append([TITLES[mode], side, *figures, "" if run is ours else f"{gap:.0e}"])
                if not gap <= LOSS_TOLERANCES[args.dtype]:
                    disagreements.append(f"{mode}: the losses of {side} differ by {gap:.0e}")
    used = arrays["attention_mask"][1:]
    lengths = np.diff([*np.flatnonzero(arrays["position_ids"][1:][used] == 0), used.sum()])
    targets = f"Real tokens a second (target {SPEED_TARGET}x)", f"Peak memory (target {MEMORY_TARGET}x)"
    print(
        report.table(["Fine-tuning", "Against", *targets], ratios),
        report.table(["Fine-tuning", "Side", "Real tokens a second", "Peak MiB", "Loss differs by"], details),
        f"{len(lengths)} conversations of {lengths.min()} to {lengths.max()} tokens in {args.steps} steps of "
        f"{args.seq_length:,}; {arrays['loss_mask'][1:].sum() / used.sum():.0%} of the tokens have a label. "
        f"{ours['name']}; {runs[fastest]['name']}.",
        sep="\n\n",
    )
    sys.exit("\n".join(disagreements) or None)


if __name__ == "__main__":
    main()
