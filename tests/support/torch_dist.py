"""Shards a model as Megatron does for `--ckpt-format torch_dist`, and writes that format without PyTorch."""

import json
import re
from argparse import Namespace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from support.torch_files import Call, dumps, named, saved

DCP = "torch.distributed.checkpoint"
FUSED_NORMS = {
    r"input_layernorm\.": "self_attention.linear_qkv.layer_norm_",
    r"pre_mlp_layernorm\.": "mlp.linear_fc1.layer_norm_",
    r"(?<=\d\.)norm\.": "mixer.in_proj.layer_norm_",
    r"mtp_model_layer\.(?!layers)": "transformer_layer.",
}
# The order in which Megatron registers the modules of a layer, with Transformer Engine.
ORDER = """enorm hnorm eh_proj dt_bias A_log mixer.D .norm. in_proj conv1d mixer.norm out_proj linear_proj
    input_layernorm linear_qkv _down_proj _up_proj q_layernorm k_layernorm kv_layernorm pre_mlp_layernorm mlp. final_"""


class Piece(NamedTuple):
    key: str
    shape: tuple
    offsets: tuple
    array: np.ndarray
    rank: int = 0  # that writes it


def _parts(name, rows, config):
    """Returns the size of each fused part, with the ending of its key."""
    if "in_proj" in name or "conv1d" in name:
        state = config.mamba_num_groups * config.mamba_state_dim
        inner = config.mamba_num_heads * config.mamba_head_dim
        parts = [(".x", inner), (".B", state), (".C", state)]
        return [(".z", inner), *parts, (".dt", config.mamba_num_heads)] if "in_proj" in name else parts
    return [("", rows // 2)] * 2 if "linear_fc1" in name and config.gate else [("", rows)]


def _pieces(name, full, config, rank, ranks):
    """Yields the ending of the key, and the shape, the offsets and the values of each chunk that a rank holds."""
    if re.search(r"(linear_proj|linear_fc2|out_proj)\.weight", name):
        yield "", full.shape, (0, rank * full.shape[1] // ranks), np.split(full, ranks, 1)[rank]
        return
    if not re.search(r"word_embeddings|output_layer|linear_qkv|linear_fc1|_up_proj|eh_proj|mixer\.", name):
        rank, ranks = 0, 1
    start = 0
    for ending, rows in _parts(name, len(full), config):
        own, zeros = rank * rows // ranks, (0,) * (full.ndim - 1)
        shape, offset = ((rows, *full.shape[1:]), own) if ending else (full.shape, start + own)
        yield ending, shape, (offset, *zeros), full[start + own :][: rows // ranks]
        start += rows


def shards(name, full, config, rank, ranks):
    """Yields the pieces of each of a rank's parameters that make up this tensor: one, or one for each expert."""
    key, counts, numbers = name, (), ()
    for plain, fused in FUSED_NORMS.items():
        key = re.sub(plain, fused, key)
    if config.hybrid_layer_pattern:
        key = key.replace("decoder.final_layernorm", "decoder.final_norm")
    elif config.moe_layer_freq == 1 and (match := re.fullmatch(r"(decoder\.layers\.)(\d+)\.(.*)", key)):
        key, counts, numbers = match[1] + match[3], (config.num_layers,), (int(match[2]),)
    entries = [(counts, numbers, full)]
    if ".experts." in name:
        key = key.replace(".experts.", ".experts.experts.")
        entries = [((*counts, len(full)), (*numbers, number), each) for number, each in enumerate(full)]
    for counts, numbers, entry in entries:
        yield [
            Piece(key + ending, (*counts, *shape), (*numbers, *offsets), array[(None,) * len(counts)], rank)
            for ending, shape, offsets, array in _pieces(name, entry, config, rank, ranks)
        ]


def model_space(tensors, config, ranks, prefix=""):
    found = (
        p for item in tensors.items() for r in range(ranks) for each in shards(*item, config, r, ranks) for p in each
    )
    return list({(p.key, p.offsets): p._replace(key=prefix + p.key) for p in found}.values())


def flattened(pieces):
    """`fully_sharded_model_space`, with each shard cut in two by the data-parallel ranks."""
    for key, shape, offsets, array, rank in pieces:
        counts, numbers = np.floor_divide([shape, offsets], array.shape).tolist()
        for start, run in zip((0, array.size // 3), np.split(array.ravel(), [array.size // 3]), strict=True):
            yield Piece(key, (*counts, array.size), (*numbers, start), run[(None,) * len(shape)], rank)


def _position(name):
    block = ("embedding", "decoder.layers", "decoder.final", "mtp", "output").index(
        re.match(r"embedding|decoder\.layers|decoder\.final|mtp|output", name)[0]
    )
    place = max((number for number, word in enumerate(ORDER.split()) if word in name), default=0)
    numbers = [int(number) for number in re.findall(r"\.(\d+)\.", name)]
    inner = numbers[1:] or [0] if "mtp_model_layer" in name else [-1 if place < 3 else 99] * (block == 3)
    return block, numbers[:1], inner, place


def buckets(tensors, config, ranks, state, stages=2, data_ranks=3, per_bucket=7):
    """`dp_reshardable`. The first stage has the embedding and layer 0; with a tied head, the last has a copy."""
    for stage, rank in np.ndindex(stages, ranks):
        names = [n for n in tensors if stages == 1 or n.startswith(("embedding", "decoder.layers.0.")) != bool(stage)]
        names = sorted(names, key=_position) + ["embedding.word_embeddings.weight"] * (
            stage and "output_layer.weight" not in tensors
        )
        own = [each for name in names for each in shards(name, tensors[name], config, rank, ranks)]
        own = [np.concatenate([piece.array.ravel() for piece in each]) for each in reversed(own)]
        for first in range(0, len(own), per_bucket):
            runs = [run for each in own[first : first + per_bucket] for run in (each, np.ones(-each.size % 64, "f"))][
                :-1
            ]
            flat, group = np.concatenate(runs), stage * ranks + rank
            share = -(-flat.size // (128 * data_ranks)) * 128
            cuts = sorted({*np.cumsum([run.size for run in runs]).tolist(), *range(0, flat.size, share)})
            key = f"optimizer.distributed.dp_group_idx_{group}.gbuf_idx_0.dtype_(torch.bfloat16, torch.float32)"
            key += f".bucket_idx_{first // per_bucket}.{state}"
            for start, end in pairwise(cuts):
                yield Piece(key, flat.shape, (start,), flat[start:end], group * data_ranks + start // share)


def _size(numbers):
    return Call("torch.Size", tuple(numbers))


def write(directory, pieces, args, objects=(), common_file=False, edit=None, **common):
    """Returns the iteration's folder. `edit` may change the index's fields."""
    common = {"args": Namespace(**args), "checkpoint_version": 3.0, "iteration": 0} | common
    (folder := directory / f"iter_{common['iteration']:07d}").mkdir(parents=True)
    entries, places, files = {}, {}, {}

    def add(key, offsets, content, rank):
        file, blob = files.setdefault(name := f"__{rank}_0.distcp", bytearray()), saved(content)
        index = {"fqn": key, "index": 0} | ({} if offsets is None else {"offset": _size(offsets)})
        place = {"relative_path": name, "offset": len(file), "length": len(blob)}
        places[Call(f"{DCP}.metadata.MetadataIndex", state=index)] = Call(f"{DCP}.filesystem._StorageInfo", state=place)
        file += blob

    for key, shape, offsets, array, rank in pieces:
        properties = Call(f"{DCP}.metadata.TensorProperties", state=(named(f"torch.{array.dtype.name}"), None, False))
        entry = {"size": _size(shape), "chunks": [], "properties": properties}
        chunk = Call(
            f"{DCP}.metadata.ChunkStorageMetadata", state={"offsets": _size(offsets), "sizes": _size(array.shape)}
        )
        entries.setdefault(key, Call(f"{DCP}.metadata.TensorStorageMetadata", state=entry)).state["chunks"].append(
            chunk
        )
        add(key, offsets, array, rank)
    for key, value in (dict(objects) | ({} if common_file else {"common_state/shard_0_1": common})).items():
        entries[key] = Call(f"{DCP}.metadata.BytesStorageMetadata")
        add(key, None, [value], 0)
    fields = {"state_dict_metadata": entries, "storage_data": places}
    if edit:
        edit(fields)
    files[".metadata"] = dumps(Call(f"{DCP}.metadata.Metadata", state=fields))
    files["metadata.json"] = json.dumps({"sharded_backend": "torch_dist", "sharded_backend_version": 1}).encode()
    for name, data in (files | ({"common.pt": saved(common)} if common_file else {})).items():
        (folder / name).write_bytes(data)
    (directory / "latest_checkpointed_iteration.txt").write_text(str(common["iteration"]))
    return folder
