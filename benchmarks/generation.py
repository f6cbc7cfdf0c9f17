"""Greedy decoding with GPT-2 124M, beside transformers' `generate` on the same weights and prompts.

The sides stay alive and take turns call by call, so that they meet the same load. With --side it is one of them, and
prints one JSON line.
"""

import argparse
import json
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import report
from sides import PEER_PYTHON, Side, run_in_lockstep, run_side, tuned_environment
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


def open_megac(folder: Path, device: str, cuda_graphs: bool = True) -> Generate:
    import megac

    megac.set_device(device)
    model = megac.load(folder, dtype=getattr(megac, DTYPES[device]))
    return lambda prompts, count: megac.generate(model, prompts, count, cuda_graphs=cuda_graphs)


def open_transformers(folder: Path, device: str) -> Generate:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=DTYPES[device]).to("cpu" if REHEARSAL else device)
    model.generation_config.eos_token_id = None

    def generate(prompts: list[list[int]], count: int) -> list[list[int]]:
        ids = torch.tensor(prompts, device=model.device)
        return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False).tolist()

    return generate


SIDES = {"megac": open_megac, "eager": partial(open_megac, cuda_graphs=False), "transformers": open_transformers}


def measure(generate: Generate, device: str, rounds: int) -> dict[int, Any]:
    """Times whole calls, with their prefill and the capture of their graphs. The process stops itself before each."""
    found = {}
    for size in TARGETS[device]:
        prompts = np.random.default_rng(0).integers(GPT2["vocab_size"], size=(size, PROMPT_TOKENS)).tolist()
        generate(prompts, 2 if device == "cpu" else NEW_TOKENS[device])
        rates = []
        for _ in range(rounds):
            signal.raise_signal(signal.SIGSTOP)
            start = time.perf_counter()
            ids = generate(prompts, NEW_TOKENS[device])
            rates.append(size * NEW_TOKENS[device] / (time.perf_counter() - start))
        found[size] = {"rates": rates, "ids": ids}
    return found


def check_agreement(ours: list[list[int]], theirs: list[list[int]], device: str) -> None:
    """Rounding decides between tokens that nearly tie, and then all that follow: rarely in fp32, often in bf16."""
    end = None if DTYPES[device] == "float32" else PROMPT_TOKENS + 1
    same = sum(len(one) == len(other) and one[:end] == other[:end] for one, other in zip(ours, theirs, strict=True))
    if len(ours) - same > len(ours) // 4 + (end is not None):
        sys.exit(f"the sides agree on only {same} of {len(ours)} continuations")


def compare(device: str, rounds: int) -> str:
    ours = {"megac, tokens a second": "megac"} | ({"Without CUDA graphs": "eager"} if device == "cuda" else {})
    peers = {"transformers": {}}
    if device == "cpu" and (tuned := tuned_environment()):
        peers["transformers, tuned"] = tuned
    with tempfile.TemporaryDirectory() as folder, ExitStack() as cleanup:
        words = "generation.py", device, f"--folder={folder}", f"--rounds={rounds}"
        run_side(sys.executable, *words, "--side=weights")
        sides = [Side(sys.executable, *words, f"--side={side}") for side in ours.values()]
        sides += [Side(PEER_PYTHON, *words, "--side=transformers", **environment) for environment in peers.values()]
        run_in_lockstep(sides, cleanup)
        results = [side.result() for side in sides]
    rows = []
    for size, target in TARGETS[device].items():
        ids, rates = ([result[str(size)][key] for result in results] for key in ("ids", "rates"))
        if ids[0] != ids[len(ours) - 1]:
            sys.exit("megac's text differs with and without CUDA graphs")
        for theirs in ids[len(ours) :]:
            check_agreement(ids[0], theirs, device)
        ratio = report.estimate(np.divide(rates[0], max(rates[len(ours) :], key=np.median)))
        rows.append([size, *(f"{rate:,.0f}" for rate in np.median(rates, 1)), f"{ratio:.2f}", f"{target}x"])
    return report.table(["Batch", *ours, *peers, "Over the faster peer", "Target"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=list(TARGETS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--side", choices=["weights", *SIDES])
    parser.add_argument("--folder", type=Path)
    args = parser.parse_args()
    if args.side == "weights":
        write_model(args.folder)
        print("{}")
    elif args.side:
        folder = args.folder / ("transformers" if args.side == "transformers" else "megac")
        print(json.dumps(measure(SIDES[args.side](folder, args.device), args.device, args.rounds)))
    else:
        if args.device == "cuda":
            report.need_gpu()
        print(compare(args.device, args.rounds))


if __name__ == "__main__":
    main()
