"""--wandb-project: a run of Weights & Biases, which gets the job's arguments and the scalars that TensorBoard gets."""

from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from megac.errors import InputError


@contextmanager
def wandb_run(args: Namespace, config: Mapping[str, Any]) -> Iterator[Any]:
    """Yields the `wandb` module with a run open, as Megatron's `get_wandb_writer` returns it."""
    try:
        import wandb
    except ModuleNotFoundError:
        raise InputError("--wandb-project needs the wandb package: pip install 'megac[wandb]'") from None
    if folder := args.wandb_save_dir or (args.save and Path(args.save, "wandb")):
        Path(folder).mkdir(parents=True, exist_ok=True)
    plain = {name: x if isinstance(x, int | float | list | None) else str(x) for name, x in config.items()}
    names = {"project": args.wandb_project, "name": args.wandb_exp_name or None, "entity": args.wandb_entity or None}
    try:
        run = wandb.init(dir=folder, config=plain, reinit="finish_previous", **names)
    except wandb.Error as error:
        raise InputError(f"Weights & Biases cannot start a run: {error}") from None
    exit_code = 1  # The run's own context manager would also print a traceback.
    try:
        yield wandb
        exit_code = 0
    finally:
        run.finish(exit_code)
