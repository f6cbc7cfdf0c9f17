"""Which layers each pipeline stage holds. With virtual stages, model chunk j of rank r is stage j * ranks + r."""

import re
from itertools import accumulate, pairwise
from typing import NamedTuple

from megac import mpu
from megac.errors import InputError
from megac.model.config import ModelConfig
from megac.model.layer_spec import DEPTH_SEPARATOR, MAX_LAYERS, STAGE_SEPARATOR, mtp_symbols

# The fields of ModelConfig that place the layers. They change no result, and checkpoints do not store them.
PLACEMENT_SETTINGS = (
    *("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers"),
    *("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split"),
    "pipeline_model_parallel_layout",
)
_MAX_LAYOUT_SYMBOLS = 4 * MAX_LAYERS


class Placement(NamedTuple):
    layers: list[range]  # the numbers of each stage's layers
    mtp_stage: int  # has the decoder's final norm, and the layers of multi-token prediction if there are any


def parse_layout(layout: str) -> list[str]:
    """Expands a layout such as `Et*3|(tt|)*2,m|L` into the symbols of each stage."""
    too_long = InputError(f"the layout {layout!r:.80} has more than {_MAX_LAYOUT_SYMBOLS} symbols")
    if len(layout) > _MAX_LAYOUT_SYMBOLS:
        raise too_long
    added = 0

    def repeat(match: re.Match[str]) -> str:
        nonlocal added
        added += len(match[1]) * int(match[2])
        if added > _MAX_LAYOUT_SYMBOLS:
            raise too_long
        return match[1] * int(match[2])

    text = re.sub(r"[,\s]", "", layout)
    for repeated in (r"\(([^()]+)\)\*(\d{1,9})", r"([EtmL|])\*(\d{1,9})"):
        text = re.sub(repeated, repeat, text)
    if unknown := re.search(r"[^EtmL|]", text):
        raise InputError(
            f"the layout {layout!r:.80} has a stray {unknown[0]!r}; use E (the embedding), t (a layer), m (a depth of "
            "multi-token prediction), L (the loss), | (the end of a stage), and t*3 or (tt|)*3 to repeat"
        )
    return text.split(STAGE_SEPARATOR)


def listed_stages(config: ModelConfig) -> int | None:
    """Returns the number of stages that a layout or a hybrid's pattern lists."""
    if config.pipeline_model_parallel_layout:
        return len(parse_layout(config.pipeline_model_parallel_layout))
    return len(segments) if len(segments := _pattern_segments(config)) > 1 else None


def place_layers(config: ModelConfig, ranks: int, chunks: int = 1) -> Placement:
    """Divides the layers among `ranks` pipeline ranks with `chunks` virtual stages each."""
    stages, mtp_stage = ranks * chunks, ranks * chunks - 1
    if stages == 1:
        return Placement([range(config.num_layers)], 0)
    _check_one_way_is_given(config)
    if layout := config.pipeline_model_parallel_layout:
        symbols = _merged(_checked_layout(config, layout), stages, f"the layout {layout}")
        sizes = [stage.count("t") for stage in symbols]
        mtp_stage = next((number for number, stage in enumerate(symbols) if "m" in stage), mtp_stage)
        if mtp_stage < stages - 1 and (mtp_stage < stages - ranks or mtp_stage % ranks == 0):
            raise InputError(f"the layout {layout} must have its m on a rank's last stage, and not on the first rank")
    elif len(segments := _pattern_segments(config)) > 1:
        sizes = list(map(len, _merged(segments, stages, f"the pattern {config.hybrid_layer_pattern}")))
    else:
        sizes = _even_sizes(config, ranks, chunks)
    return Placement([range(*ends) for ends in pairwise(accumulate(sizes, initial=0))], mtp_stage)


def current_placement(config: ModelConfig) -> tuple[Placement, int]:
    """Returns the placement on the running ranks, and the stage that is being built or run."""
    pp = mpu.get_pipeline_model_parallel_group()
    placement = place_layers(config, pp.size, mpu.get_virtual_pipeline_model_parallel_world_size() or 1)
    return placement, (mpu.get_virtual_pipeline_model_parallel_rank() or 0) * pp.size + pp.rank


def embedding_ranks(config: ModelConfig, ranks: int, chunks: int = 1) -> tuple[int, int]:
    """Returns the pipeline ranks that join the first in the embedding group. The two may be the same."""
    mtp_rank = place_layers(config, ranks, chunks).mtp_stage % ranks
    return mtp_rank, mtp_rank if config.untie_embeddings_and_output_weights else ranks - 1


def check_embedding_group(config: ModelConfig) -> None:
    """Otherwise the copies of the embedding would drift apart, in a loop that makes its own process groups."""
    pp = mpu.get_pipeline_model_parallel_group()
    others = embedding_ranks(config, pp.size, mpu.get_virtual_pipeline_model_parallel_world_size() or 1)
    holders = {0, *others}
    if mpu.get_embedding_group().size != (len(holders) if pp.rank in holders else 1):
        raise InputError(f"this pipeline layout needs initialize_model_parallel(embedding_stages={others})")


def _pattern_segments(config: ModelConfig) -> list[str]:
    return (config.hybrid_layer_pattern or "").partition(DEPTH_SEPARATOR)[0].split(STAGE_SEPARATOR)


def _check_one_way_is_given(config: ModelConfig) -> None:
    ends = config.decoder_first_pipeline_num_layers, config.decoder_last_pipeline_num_layers
    accounts = config.account_for_embedding_in_pipeline_split or config.account_for_loss_in_pipeline_split
    ways = {
        f"the pattern {config.hybrid_layer_pattern}": len(_pattern_segments(config)) > 1,
        f"the layout {config.pipeline_model_parallel_layout}": config.pipeline_model_parallel_layout,
        "a first or last size": ends != (None, None),
        "accounting for the embedding or the loss": accounts,
    }
    if len(given := [name for name, is_given in ways.items() if is_given]) > 1:
        raise InputError(f"{given[0]} already says where the stages end, so it excludes {given[1]}")


def _checked_layout(config: ModelConfig, layout: str) -> list[str]:
    stages, depths = parse_layout(layout), len(mtp_symbols(config))
    symbols = "".join(stages)
    if not (re.fullmatch("Et*m*L", symbols) and "E" in stages[0] and "L" in stages[-1]):
        raise InputError(f"the layout {layout} must have E on its first stage, then each t, each m, and L on its last")
    if symbols.count("t") != config.num_layers:
        raise InputError(f"the layout {layout} has {symbols.count('t')} t, but the model {config.num_layers} layers")
    if symbols.count("m") != depths:
        raise InputError(
            f"the layout {layout} has {symbols.count('m')} m, but the model {depths} depths of multi-token prediction"
        )
    if sum("m" in stage for stage in stages) > 1:
        raise InputError(f"the layout {layout} must have every m on one stage")
    return stages


def _merged(segments: list[str], stages: int, what: str) -> list[str]:
    """Joins neighbors where there are fewer stages than segments, as when a job's model runs without interleaving."""
    each, left = divmod(len(segments), stages)
    if left:
        raise InputError(f"{what} has {len(segments)} segments, for {stages} pipeline stages")
    return ["".join(segments[stage * each : (stage + 1) * each]) for stage in range(stages)]


def _even_sizes(config: ModelConfig, ranks: int, chunks: int) -> list[int]:
    """As in Megatron, a first or last size is that of a rank, whose chunks share it equally."""
    first, last = config.decoder_first_pipeline_num_layers, config.decoder_last_pipeline_num_layers
    embedding, loss = config.account_for_embedding_in_pipeline_split, config.account_for_loss_in_pipeline_split
    head, tail = [] if first is None else [first], [] if last is None else [last]
    rest, others = config.num_layers + embedding + loss - sum(head + tail), ranks - len(head + tail)
    layers = " and ".join([f"{config.num_layers} layers", *["the embedding"] * embedding, *["the loss"] * loss])
    if min([rest, others, *head, *tail]) < 0 or (rest % others if others else rest):
        ends = "".join(f", with {n} on the {end}" for n, end in ((first, "first"), (last, "last")) if n is not None)
        raise InputError(f"{layers} do not divide among {ranks} pipeline stages{ends}")
    by_rank = [*head, *[rest // max(others, 1)] * others, *tail]
    if uneven := [size for size in by_rank if size % chunks]:
        raise InputError(
            f"{layers} give a rank {uneven[0]}, which do not divide among {chunks} virtual stages; "
            "--pipeline-model-parallel-layout can give each stage any number"
        )
    sizes = [size // chunks for size in by_rank] * chunks
    sizes[0] -= embedding
    sizes[-1] -= loss
    return sizes
