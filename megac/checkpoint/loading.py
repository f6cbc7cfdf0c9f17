"""Finding a checkpoint, and loading it under any layout. A rank reads only its own slices, one at a time."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from numpy.typing import DTypeLike

from megac import _C, mpu
from megac._C import Tensor
from megac.checkpoint import buffers, directories, dropout_mask, files, metadata
from megac.checkpoint.files import StoredTensor
from megac.checkpoint.metadata import Chunks
from megac.core.dtypes import DType, float32
from megac.core.textfiles import FilePath, read_json_object
from megac.core.typed_json import Count, get_field
from megac.distributed.comm import run_on_all_ranks
from megac.errors import InputError
from megac.global_vars import print_rank_0
from megac.model import LanguageModel, ModelConfig
from megac.nn import Module, Parameter, memory
from megac.optim import Optimizer
from megac.tokenizer import Tokenizer, load_tokenizer

VOCABULARY = ("embedding.word_embeddings.weight", "output_layer.weight")


def _shards(wanted: list[tuple[Parameter, StoredTensor, DType]]) -> Iterator[Tensor]:
    """This tensor rank's part of each. The data ranks read one each in turn, and share them."""
    data = mpu.get_data_parallel_group()
    for first in range(0, len(wanted), data.size):
        turn = wanted[first : first + data.size]
        own = [parameter.shard(source).to(dtype) for parameter, source, dtype in turn[data.rank :][:1]]
        if data.size == 1:
            yield own[0]
            continue
        for reader, (parameter, _, dtype) in enumerate(turn):
            shard = _C.full(parameter.local_shape, 0, dtype, None)
            yield data.broadcast(shard.copy_(own[0]) if reader == data.rank else shard, reader)


class Checkpoint:
    """One saved iteration. An imported model has iteration 0, an empty state and no optimizer."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._where = folder, folder / directories.MANIFEST
        record, where = read_json_object(self._where), self._where
        if (version := get_field(record, "format", int, where)) != directories.FORMAT:
            raise InputError(f"{where} is in format {version}, and this megac reads format {directories.FORMAT}")
        self.iteration = get_field(record, "iteration", Count, where)
        self.state: dict[str, Any] = get_field(record, "state", dict, where)
        config = get_field(record, "config", dict | None, where)
        self.config = None if config is None else metadata.config_from_json(config, where)
        self._data = files.file_in(folder, record.get("data"), where)
        self._index: dict[str, Any] = get_field(record, "tensors", dict, where)
        self._optimizer = get_field(record, "optimizer", dict | None, where)
        self._tokenizer = get_field(record, "tokenizer", dict | None, where)
        imported = get_field(record, "imported", dict | None, where)
        self.imported: dict[str, Any] = (
            imported or get_field(self._tokenizer or {}, "imported", dict | None, where) or {}
        )
        self.has_optimizer = self._optimizer is not None
        self._legacy_mask = dropout_mask.is_legacy(record, where)
        self.changed_layers = get_field(record, "changed_layers", list | None, where) or []

    def tokenizer(self) -> Tokenizer | None:
        """The one that was saved with the weights, or None."""
        if self._tokenizer is None:
            return None
        return load_tokenizer(self._data / directories.TOKENIZER, self._tokenizer)

    def model_config(self) -> ModelConfig:
        if self.config is None:
            raise InputError(f"{self.folder} holds a model of the user's own: build it, and call load_weights")
        return self.config

    def built_in_config(self) -> ModelConfig:
        """The settings, if the built-in model with them computes what the saved model did."""
        if names := self.changed_layers:
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            raise InputError(
                f"{self.folder} was saved from a model with changes to {', '.join(map(str, names[:3]))}{more}, which "
                "a checkpoint cannot hold: build that model, and call load_weights. If the changes leave the logits "
                "alone, load the weights into the built-in model and save that"
            )
        return self.model_config()

    def tensors(self, keys: Iterable[str] | None = None) -> dict[str, StoredTensor]:
        """The named tensors, by default all the weights, not yet read. `tensor[...]` reads one."""
        keys = [key for key in self._index if "/" not in key] if keys is None else list(keys)
        if missing := [key for key in keys if key not in self._index]:
            raise InputError(f"{self.folder} lacks {missing[0]}")
        return files.list_indexed(self._data, {key: self._index[key] for key in keys}, self._where)

    def load_weights(self, chunks: Chunks, *, finetune: bool = False) -> None:
        """Fills a model before its optimizer is made. Nothing changes unless all fits. Every rank must call.

        The model's settings must be the saved ones, but `finetune` lets those of the positions differ.
        """
        chunks = metadata.chunk_list(chunks)
        parameters = metadata.named_parameters(chunks)
        self._compare(metadata.get_model_config(chunks), finetune)
        shares = mpu.get_pipeline_model_parallel_group().all_gather_object([name for name, _ in parameters])
        sources = self._fitting(parameters)
        if extra := sorted({key for key in self._index if "/" not in key}.difference(*shares)):
            raise InputError(f"{self.folder} holds {extra[0]}, which the model lacks")
        found: list[tuple[Module, str, StoredTensor]] = []
        run_on_all_ranks(lambda: found.extend(buffers.to_load(chunks, self._index, self.tensors)))
        buffers.load(found)
        shards = _shards([(parameter, sources[name], parameter.stored_dtype) for name, parameter in parameters])
        for (_, parameter), shard in zip(parameters, shards, strict=True):
            parameter._write_shard(shard)
        dropout_mask.choose(chunks, self._legacy_mask and not finetune)

    def load_optimizer(self, optimizer: Optimizer) -> None:
        """Restores the master weights, the moments and the count of steps. Every rank must call."""
        if self._optimizer is None:
            raise InputError(f"{self.folder} holds no optimizer: pass --no-load-optim or --finetune")
        steps = get_field(self._optimizer, "steps", Count, self._where)
        states = get_field(self._optimizer, "states", list, self._where)
        if states != list(optimizer.state_names):
            raise InputError(f"{self.folder} holds another kind of optimizer: pass --no-load-optim or --finetune")
        wanted = []
        for parameter in optimizer.parameters:
            for state in states:
                key = f"{state}/{parameter.name}"  # an fp32 weight is its own master copy
                wanted.append(
                    (parameter.name if state == "master" and key not in self._index else key, parameter, state)
                )
        sources = self._fitting([(key, parameter) for key, parameter, _ in wanted])
        shards = _shards([(parameter, sources[key], float32) for key, parameter, _ in wanted])
        for (_, parameter, state), shard in zip(wanted, shards, strict=True):
            optimizer.write(parameter, state, shard)
        optimizer.steps = steps

    def _fitting(self, wanted: list[tuple[str, Parameter]]) -> dict[str, StoredTensor]:
        sources: dict[str, StoredTensor] = {}

        def check() -> None:
            sources.update(self.tensors(key for key, _ in wanted))
            for key, parameter in wanted:
                source, shape = sources[key], parameter.whole_shape
                if (
                    parameter.name in VOCABULARY
                    and self.config
                    and source.shape == (self.config.softmax_vocab_size, *shape[1:])
                ):
                    sources[key] = source = replace(source, shape=min(shape, source.shape))  # without its padding
                if source.shape != shape or (source.dtype.kind in "ib") != (parameter.stored_dtype.kind in "ib"):
                    found, expected = f"{source.dtype} {list(source.shape)}", f"{parameter.stored_dtype} {list(shape)}"
                    raise InputError(f"{source.path}: {key} is {found}, but the model's is {expected}")
            size = memory.unmaterialized_bytes(parameter for _, parameter in wanted)
            memory.require(size, f"the weights of {self.folder}", "use 16 bits, or more tensor or pipeline ranks")

        run_on_all_ranks(check)
        return sources

    def _compare(self, wanted: ModelConfig | None, finetune: bool) -> None:
        if self.config is None or wanted is None:
            return
        saved, faults = self.config, []
        for name, (old, new) in metadata.config_differences(saved, wanted).items():
            if finetune and name in metadata.POSITION_SETTINGS:
                print_rank_0(f"> fine-tuning with {name} {new}, where {self.folder} has {old}")
            else:
                faults.append(f"{name} {old} (not {new})")
        saved_rows, rows = saved.softmax_vocab_size, wanted.softmax_vocab_size
        if not saved.vocab_size <= rows <= saved_rows:
            advice = f"; to keep its rows, pass --padded-vocab-size {saved_rows} --padded-vocab-in-softmax"
            faults.append(f"a vocabulary of {saved_rows} (not {rows}{advice if rows < saved_rows else ''})")
        elif rows < saved_rows:
            print_rank_0(f"WARNING: without --padded-vocab-in-softmax, the padding rows of {self.folder} are dropped")
        if faults:
            raise InputError(f"the model differs from {self.folder}, which has {', '.join(faults)}")


def exists(directory: FilePath) -> bool:
    """Whether a save has ever been completed there. `find` may still refuse what it holds."""
    path = Path(directory)
    return (
        (path / directories.TRACKER).exists()
        or (path / directories.MANIFEST).exists()
        or bool(directories.complete_folders(path))
    )


def find(directory: FilePath, iteration: int | None = None) -> Checkpoint:
    """The given iteration, or else the one that the directory's tracker names. An iteration's folder will do too."""
    path = Path(directory)
    if not path.is_dir():
        raise InputError(f"there is no checkpoint at {path}: no such folder")
    whole, asked = directories.complete_folders(path), ""
    if iteration is not None:
        folder = directories.iteration_folder(path, iteration)
    elif (path / directories.MANIFEST).exists():
        folder = path
    elif (path / directories.TRACKER).exists():
        folder, asked = (
            directories.iteration_folder(path, directories.read_tracker(path)),
            f", which {directories.TRACKER} names",
        )
    else:
        folder = whole[-1] if whole else path  # the first save stopped just short of writing the tracker
    if (folder / directories.MANIFEST).exists():
        return Checkpoint(folder)
    if any(any(folder.glob(sign)) for sign in ("mp_rank_*", "*.distcp", "config.json")):
        raise InputError(f"{path} is not in megac's format: convert it with `megac import {path} NEW_DIR`")
    others = f"; {path} holds {', '.join(folder.name for folder in whole[-5:])}" if whole else ""
    raise InputError(f"there is no checkpoint at {folder}{asked}{others}")


def load(directory: FilePath, iteration: int | None = None, *, dtype: DTypeLike | None = None) -> LanguageModel:
    """The saved model, or this rank's part of it, on the default device, in evaluation mode, with its `tokenizer`."""
    checkpoint = find(directory, iteration)
    config = checkpoint.built_in_config()
    if config.num_layers > len(checkpoint._index):
        raise InputError(f"{checkpoint.folder} has too few tensors for its {config.num_layers} layers")
    ends = mpu.is_pipeline_first_stage(), mpu.is_pipeline_last_stage()
    model = metadata.build_model(config, *ends, params_dtype=config.params_dtype if dtype is None else dtype)
    model.tokenizer = checkpoint.tokenizer()
    checkpoint.load_weights(model)
    return model.eval()
