"""Greedy decoding with GPT-2 124M, beside transformers' `generate` on the same weights and prompts.

With --side it is one side of that comparison, and prints one JSON line.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import report
from sides import PEER_PYTHON, run_side, tuned_environment
from workload import REHEARSAL

GPT2 = {"num_layers": 12, "hidden_size": 768, "num_attention_heads": 12, "vocab_size": 50257}
PROMPT_TOKENS = 32
NEW_TOKENS = {"cpu": 64, "cuda": 256}
DTYPES = {"cpu": "float32", "cuda": "bfloat16"}
TARGETS = {"cpu": {1: 1.1, 16: 1.5}, "cuda": {1: 3, 16: 3}}  # by the batch's size
if REHEARSAL:
    GPT2, NEW_TOKENS["cuda"] = {"num_layers": 1, "hidden_size": 64, "num_attention_heads": 1, "vocab_size": 256}, 2

Generate = Callable[[list[list[int]], int], list[list[int]]]


def write_model(folder: Path) -> None:
    """Random weights, which cost what trained ones do."""
    import megac
    from megac.convert.exporting import export_model

    config = megac.model.ModelConfig(**GPT2, max_position_embeddings=1024)
    megac.checkpoint.save(folder / "megac", 1, megac.model.GPTModel(config))
    export_model(megac.checkpoint.find(folder / "megac"), folder / "transformers")


def open_megac(folder: Path, device: str) -> Generate:
    import megac

    megac.set_device(device)
    model = megac.load(folder, dtype=getattr(megac, DTYPES[device]))
    return lambda prompts, count: megac.generate(model, prompts, count)


def open_transformers(folder: Path, device: str) -> Generate:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=DTYPES[device]).to("cpu" if REHEARSAL else device)
    model.generation_config.eos_token_id = None

    def generate(prompts: list[list[int]], count: int) -> list[list[int]]:
        ids = torch.tensor(prompts, device=model.device)
        return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False).tolist()

    return generate


SIDES = {"megac": open_megac, "transformers": open_transformers}


def measure(generate: Generate, device: str) -> dict[int, Any]:
    """Whole calls, prefill included."""
    found = {}
    for size in TARGETS[device]:
        prompts = np.random.default_rng(0).integers(GPT2["vocab_size"], size=(size, PROMPT_TOKENS)).tolist()
        generate(prompts, 2 if device == "cpu" else NEW_TOKENS[device])
        start = time.perf_counter()
        ids = generate(prompts, NEW_TOKENS[device])
        found[size] = {"rate": size * NEW_TOKENS[device] / (time.perf_counter() - start), "ids": ids}
    return found


def check_agreement(ours: list[list[int]], theirs: list[list[int]], device: str) -> None:
    """Rounding decides between tokens that nearly tie, and then all that follow: rarely in fp32, often in bf16."""
    end = None if DTYPES[device] == "float32" else PROMPT_TOKENS + 1
    same = sum(len(one) == len(other) and one[:end] == other[:end] for one, other in zip(ours, theirs, strict=True))
    if len(ours) - same > len(ours) // 4 + (end is not None):
        sys.exit(f"the sides agree on only {same} of {len(ours)} continuations")


def compare(device: str, rounds: int) -> str:
    peers = {"transformers": {}}
    if device == "cpu" and (tuned := tuned_environment()):
        peers["transformers, tuned"] = tuned
    with tempfile.TemporaryDirectory() as folder:
        run_side(sys.executable, "generation.py", device, "--side=weights", f"--folder={folder}")

        def run(python: str, side: str, environment: dict[str, str]) -> dict[str, Any]:
            found = run_side(python, "generation.py", device, f"--side={side}", f"--folder={folder}", **environment)
            rates = (f"{each['rate']:,.0f} tokens/s in a batch of {size}" for size, each in found.items())
            print(f"{side}: {', '.join(rates)}", file=sys.stderr)
            return found

        rounds = [
            [run(sys.executable, "megac", {}), *(run(PEER_PYTHON, "transformers", each) for each in peers.values())]
            for _ in range(rounds)
        ]
    rows = []
    for size, target in TARGETS[device].items():
        ours, *others = rounds[0]
        for theirs in others:
            check_agreement(ours[str(size)]["ids"], theirs[str(size)]["ids"], device)
        rates = np.array([[side[str(size)]["rate"] for side in round_] for round_ in rounds])
        ratio = median(rates[:, 0] / rates[:, 1:].max(1))
        rows.append([size, *(f"{rate:,.0f}" for rate in np.median(rates, 0)), f"**{ratio:.2f}x**", f"{target}x"])
    return report.table(["Batch", "megac, tokens a second", *peers, "Over the faster peer", "Target"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=list(TARGETS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--side", choices=["weights", *SIDES])
    parser.add_argument("--folder", type=Path)
    args = parser.parse_args()
    if args.side == "weights":
        write_model(args.folder)
        print("{}")
    elif args.side:
        print(json.dumps(measure(SIDES[args.side](args.folder / args.side, args.device), args.device)))
    else:
        if args.device == "cuda":
            report.need_gpu()
        print(compare(args.device, args.rounds))


if __name__ == "__main__":
    main()
