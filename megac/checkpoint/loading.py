"""Finds a checkpoint and loads it under any parallel layout. A rank reads only its own shards, one at a time."""

import re
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from numpy.typing import DTypeLike

from megac import _C, mpu
from megac._C import Tensor
from megac.checkpoint import directories, metadata, mtp_depths, tensor_files
from megac.checkpoint.buffers import buffers_to_load, load_buffers
from megac.checkpoint.directories import MANIFEST, TRACKER
from megac.checkpoint.fp8_scales import load_scales
from megac.checkpoint.metadata import Chunks, stored_name
from megac.checkpoint.tensor_files import StoredTensor
from megac.checkpoint.unsharded_states import load_states
from megac.core.devices import require_memory
from megac.core.dtypes import DType, float32
from megac.core.textfiles import FilePath
from megac.core.typed_json import Count, get_field
from megac.distributed.comm import get_group, run_on_all_ranks
from megac.errors import InputError
from megac.global_vars import print_rank_0
from megac.model import LanguageModel, ModelConfig
from megac.model.lora import is_adapter
from megac.model.models import build_model
from megac.nn import Module, Parameter
from megac.nn.parameter import unmaterialized_bytes
from megac.optim import Optimizer
from megac.tokenizer import Tokenizer, load_tokenizer

_VOCAB_WEIGHTS = metadata.EMBEDDING, metadata.OUTPUT_LAYER


def _read_shards(wanted: list[tuple[Parameter, StoredTensor, DType]]) -> Iterator[tuple[int, Tensor]]:
    """Yields this rank's shards, each with its index in `wanted`. One rank of a replica group reads for all."""
    for name in sorted({parameter.replica_group for parameter, *_ in wanted}):
        replicas = get_group(name)
        items = [(index, *item) for index, item in enumerate(wanted) if item[0].replica_group == name]
        for first in range(0, len(items), replicas.size):
            batch = items[first : first + replicas.size]
            own = [parameter.shard(source).to(dtype) for _, parameter, source, dtype in batch[replicas.rank :][:1]]
            if replicas.size == 1:
                yield batch[0][0], own[0]
                continue
            for reader, (index, parameter, _, dtype) in enumerate(batch):
                shard = _C.full(parameter.local_shape, 0, dtype, None)
                yield index, replicas.broadcast(shard.copy_(own[0]) if reader == replicas.rank else shard, reader)


class Checkpoint:
    """One saved iteration. An imported model has iteration 0, an empty state and no optimizer."""

    def __init__(self, folder: Path) -> None:
        path = folder / MANIFEST
        manifest = metadata.read_manifest(path)
        self._manifest, self._manifest_path = manifest, path
        self._data = tensor_files.file_in(folder, manifest.data, path)
        self.folder, self.iteration, self.state = folder, manifest.iteration, manifest.state
        self.config = None if manifest.config is None else metadata.config_from_json(manifest.config, path)
        self.has_optimizer = manifest.optimizer is not None
        self.has_adapters = any(map(is_adapter, manifest.tensors))
        self.changed_layers = manifest.changed_layers or []
        # An imported model's JSON files, by name. They are stored with the tokenizer if there is one.
        self.imported = manifest.imported or get_field(
            manifest.tokenizer or {}, "imported", dict[str, dict[str, Any]], path, {}
        )

    def tokenizer(self) -> Tokenizer | None:
        """Returns the tokenizer that was saved with the weights, or None."""
        if self._manifest.tokenizer is None:
            return None
        return load_tokenizer(self._data / directories.TOKENIZER, self._manifest.tokenizer)

    def model_config(self) -> ModelConfig:
        if self.config is None:
            raise InputError(f"{self.folder} holds a custom model: build it, and call load_weights")
        return self.config

    def built_in_config(self) -> ModelConfig:
        """Returns the config, having checked that the built-in model computes what the saved model did."""
        if names := self.changed_layers:
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            raise InputError(
                f"{self.folder} was saved from a model with changes to {', '.join(names[:3])}{more}, which "
                "a checkpoint cannot hold: build that model, and call load_weights. If the changes leave the logits "
                "alone, load the weights into the built-in model and save that"
            )
        return self.model_config()

    def tensors(self, keys: Iterable[str] | None = None) -> dict[str, StoredTensor]:
        """Returns the named tensors, by default all the weights, without reading them. `tensor[...]` reads one."""
        keys = self._weight_names() if keys is None else list(keys)
        if missing := [key for key in keys if key not in self._manifest.tensors]:
            raise InputError(f"{self.folder} lacks {missing[0]}")
        index = {key: self._manifest.tensors[key] for key in keys}
        return tensor_files.list_indexed_tensors(self._data, index, self._manifest_path)

    def load_weights(self, chunks: Chunks, *, finetune: bool = False) -> None:
        """Loads the weights and buffers; after a mismatch the model is unchanged. Every rank must call this.

        Call it before the optimizer is made. The model's settings must be the saved ones, except that `finetune`
        allows other RoPE settings, another attention window, and other depths of multi-token prediction. Adapters keep
        their values if the checkpoint has none.
        """
        chunks = metadata.chunk_list(chunks)
        parameters, config = metadata.named_parameters(chunks), metadata.get_model_config(chunks)
        self._check_config(config, finetune)
        keys = set(self._manifest.tensors)
        if not self.has_adapters:
            parameters = [item for item in parameters if not is_adapter(item[0])]
        if finetune and self.config and config:
            depths = mtp_depths.common_depths(self.config, config)
            keys = {key for key in keys if not mtp_depths.is_beyond(key, depths)}
            parameters = [item for item in parameters if not mtp_depths.is_beyond(item[0], depths)]
        names_by_rank = mpu.get_world_group().all_gather_object([name for name, _ in parameters])
        sources = self._checked_tensors(parameters)
        if extra := sorted(keys.intersection(self._weight_names()).difference(*names_by_rank)):
            raise InputError(f"{self.folder} holds {extra[0]}, which the model lacks")
        found: list[tuple[Module, str, StoredTensor]] = []
        run_on_all_ranks(lambda: found.extend(buffers_to_load(chunks, sorted(keys), self.tensors)))
        load_buffers(found)
        shards = _read_shards([(parameter, sources[name], parameter.stored_dtype) for name, parameter in parameters])
        for index, shard in shards:
            parameters[index][1]._write_shard(shard)
        metadata.set_legacy_dropout_mask(chunks, self._manifest.has_legacy_dropout_mask and not finetune)

    def load_optimizer(self, optimizer: Optimizer) -> None:
        """Restores the master weights, the optimizer states, FP8's scales and the step count. All ranks must call.

        If the saved optimizer was given parameter groups, their options are restored too.
        """
        record, path = self._manifest.optimizer, self._manifest_path
        if record is None:
            raise InputError(f"{self.folder} holds no optimizer: pass --no-load-optim or --finetune")
        steps = get_field(record, "steps", Count, path)
        if get_field(record, "states", list[str], path) != list(map(stored_name, optimizer.state_names)):
            raise InputError(f"{self.folder} holds another kind of optimizer: pass --no-load-optim or --finetune")
        options: list[dict[str, Any]] = []
        run_on_all_ranks(lambda: options.extend(metadata.saved_options(optimizer, record, path)))
        wanted = []
        for parameter in optimizer.parameters:
            for state in optimizer.state_names_of(parameter):
                key = f"{stored_name(state)}/{parameter.name}"
                is_weight = state == "master" and key not in self._manifest.tensors  # an fp32 weight is its own master
                wanted.append((parameter.name if is_weight else key, parameter, state))
        sources = self._checked_tensors([(key, parameter) for key, parameter, _ in wanted])
        for index, shard in _read_shards([(parameter, sources[key], float32) for key, parameter, _ in wanted]):
            optimizer.write(*wanted[index][1:], shard)
        run_on_all_ranks(lambda: load_states(optimizer, self._manifest.tensors, self.tensors))
        load_scales(optimizer, self._manifest.tensors, self.tensors)
        optimizer.steps = steps
        for group, saved in zip(optimizer.param_groups, options, strict=True):
            group.update(saved)

    def _weight_names(self) -> list[str]:
        """The keys of optimizer states and buffers have a prefix that ends in a slash."""
        return [key for key in self._manifest.tensors if "/" not in key]

    def _checked_tensors(self, wanted: list[tuple[str, Parameter]]) -> dict[str, StoredTensor]:
        """Checks on every rank that each stored tensor matches its parameter, and that all fit in memory."""
        sources: dict[str, StoredTensor] = {}
        vocab_rows = self.config.softmax_vocab_size if self.config else None

        def check() -> None:
            sources.update(self.tensors(key for key, _ in wanted))
            for key, parameter in wanted:
                source, shape = sources[key], parameter.whole_shape
                if parameter.name in _VOCAB_WEIGHTS and source.shape == (vocab_rows, *shape[1:]):
                    sources[key] = source = replace(source, shape=min(shape, source.shape))  # drops the padding rows
                if source.shape != shape or (source.dtype.kind in "ib") != (parameter.stored_dtype.kind in "ib"):
                    found, expected = f"{source.dtype} {list(source.shape)}", f"{parameter.stored_dtype} {list(shape)}"
                    raise InputError(f"{source.path}: {key} is {found}, but the model's is {expected}")
            size = unmaterialized_bytes(parameter for _, parameter in wanted)
            advice = "use bf16 or fp16, or more tensor or pipeline parallelism"
            require_memory(size, f"the weights of {self.folder}", advice)

        run_on_all_ranks(check)
        return sources

    def _check_config(self, wanted: ModelConfig | None, finetune: bool) -> None:
        if self.config is None or wanted is None:
            return
        saved, mismatches = self.config, []
        if finetune:
            for change in mtp_depths.describe_changes(saved, wanted):
                print_rank_0(f"> fine-tuning {self.folder} {change}")
            saved, wanted = mtp_depths.common_parts(saved, wanted)
        for name, (old, new) in metadata.config_differences(saved, wanted).items():
            if finetune and name in metadata.POSITION_SETTINGS:
                print_rank_0(f"> fine-tuning with {name} {new}, where {self.folder} has {old}")
            else:
                mismatches.append(f"{name} {old} (not {new})")
        saved_rows, rows = saved.softmax_vocab_size, wanted.softmax_vocab_size
        if not saved.vocab_size <= rows <= saved_rows:
            advice = f"; to keep its rows, pass --padded-vocab-size {saved_rows} --padded-vocab-in-softmax"
            mismatches.append(f"a vocabulary of {saved_rows} (not {rows}{advice if rows < saved_rows else ''})")
        elif rows < saved_rows:
            print_rank_0(f"WARNING: without --padded-vocab-in-softmax, the padding rows of {self.folder} are dropped")
        if mismatches:
            raise InputError(f"the model differs from {self.folder}, which has {', '.join(mismatches)}")


def exists(directory: FilePath) -> bool:
    """Whether a save has ever completed in the directory. `find` may still refuse what it holds."""
    path = Path(directory)
    return (path / TRACKER).exists() or (path / MANIFEST).exists() or bool(directories.complete_folders(path))


def _refuse_other_formats(folder: Path, directory: Path, iteration: int | None) -> None:
    """Says what to run. The commands can be pasted into a shell."""
    source = directory if iteration is None else folder
    run = directory.resolve().parent if re.fullmatch(r"iter_[0-9]+|release", directory.name) else directory
    new = shlex.quote(f"{run if run.name not in ('', '..') else run.resolve()}-megac")
    command = f"`megac import {shlex.quote(str(source))} {new}`"
    if any(folder.glob("*.distcp")):
        raise InputError(
            f"{source} is in Megatron's torch_dist format: convert it once with {command}, and name that folder "
            f"instead. To continue the run, keep its other flags and pass `--load {new} --save {new}`"
        )
    if any(any(folder.glob(pattern)) for pattern in ("mp_rank_*", "config.json")):
        raise InputError(f"{source} is not in megac's format: convert it with {command}")


def find(directory: FilePath, iteration: int | None = None) -> Checkpoint:
    """Opens `iteration`, by default the one that the tracker file names. `directory` may be one iteration's folder."""
    path = Path(directory)
    if not path.is_dir():
        raise InputError(f"there is no checkpoint at {path}: no such folder")
    complete, hint = directories.complete_folders(path), ""
    if iteration is not None:
        folder = directories.iteration_folder(path, iteration)
    elif (path / MANIFEST).exists():
        folder = path
    elif (path / TRACKER).exists():
        folder = directories.iteration_folder(path, directories.read_tracker(path))
        hint = f", which {TRACKER} names"
    else:
        folder = complete[-1] if complete else path  # the first save was killed before it wrote the tracker
    if (folder / MANIFEST).exists():
        return Checkpoint(folder)
    _refuse_other_formats(folder, path, iteration)
    others = f"; {path} holds {', '.join(folder.name for folder in complete[-5:])}" if complete else ""
    raise InputError(f"there is no checkpoint at {folder}{hint}{others}")


def load(directory: FilePath, iteration: int | None = None, *, dtype: DTypeLike | None = None) -> LanguageModel:
    """Loads the model, or this rank's part of it, on the default device, in eval mode and with its `tokenizer`."""
    checkpoint = find(directory, iteration)
    config = checkpoint.built_in_config()
    if config.num_layers > len(checkpoint._manifest.tensors):
        raise InputError(f"{checkpoint.folder} has too few tensors for its {config.num_layers} layers")
    pre_process, post_process = mpu.is_pipeline_first_stage(), mpu.is_pipeline_last_stage()
    dtype = config.params_dtype if dtype is None else dtype
    model = build_model(config, pre_process, post_process, params_dtype=dtype)
    model.tokenizer = checkpoint.tokenizer()
    checkpoint.load_weights(model)
    return model.eval()
