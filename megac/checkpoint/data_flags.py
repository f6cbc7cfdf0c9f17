"""The flags that decide the order of the training samples. An imported run has these in place of a fingerprint."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any


def describe(args: Mapping[str, Any]) -> dict[str, str]:
    """Takes Megatron's args or megac's. Data files may have moved to another machine, so only their names count."""
    blend, loader = args.get("train_data_path") or args.get("data_path"), args.get("dataloader_type") or "single"
    flags = {
        "--seed": args.get("seed"),
        "--seq-length": args.get("seq_length"),
        "--split": args.get("split"),
        "--dataloader-type": loader,
        "--data-path": " ".join(PurePath(str(word)).name for word in blend) if isinstance(blend, list) else None,
        "--train-samples": args.get("train_samples") or (args.get("train_iters") or 0) * args["global_batch_size"],
    }
    if loader == "cyclic":
        flags |= {
            "--micro-batch-size": args.get("micro_batch_size"),
            "data-parallel size": args.get("data_parallel_size"),
        }
    return {name: str(value) for name, value in flags.items() if value is not None}


def changes(saved: Mapping[str, str], args: Mapping[str, Any]) -> list[str]:
    now = describe(args)
    return [f"{name} {value} (not {now.get(name)})" for name, value in saved.items() if now.get(name) != value]
