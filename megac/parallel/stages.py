"""Which layers each pipeline stage holds. Chunk j of rank r is stage j * ranks + r."""

from megac.errors import InputError


def stage_sizes(
    layers: int, stages: int, first: int | None = None, last: int | None = None, pattern: str | None = None
) -> list[int]:
    """The layers of each stage: by the `|` in a hybrid's pattern, or else evenly but for the first and the last."""
    if stages == 1:
        return [layers]
    if pattern and "|" in pattern:
        if first is not None or last is not None:
            raise InputError(f"the pattern {pattern} already says where the stages end; give no first or last size")
        segments = [len(segment) for segment in pattern.split("|")]
        if len(segments) % stages:
            raise InputError(f"the pattern {pattern} has {len(segments)} segments, for {stages} pipeline stages")
        each = len(segments) // stages
        return [sum(segments[stage * each : (stage + 1) * each]) for stage in range(stages)]
    head, tail = [] if first is None else [first], [] if last is None else [last]
    rest, others = layers - sum(head + tail), stages - len(head + tail)
    if min([rest, *head, *tail]) < 0 or (rest % others if others else rest):
        ends = "".join(f", with {n} on the {end}" for n, end in ((first, "first"), (last, "last")) if n is not None)
        raise InputError(f"{layers} layers do not divide among {stages} pipeline stages{ends}")
    return [*head, *[rest // max(others, 1)] * others, *tail]
