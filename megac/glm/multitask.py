"""GLM's multitask data: prompts and answers from JSON Lines, their packing, and the fade between two folders."""

import re
from argparse import Namespace
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megac.core.textfiles import FilePath, numbered_lines, parse_json_line, uncompressed_name
from megac.data.index_cache import digest
from megac.data.progress import with_progress
from megac.errors import InputError
from megac.glm.objective import MIN_EPOCHS, Objective, Sample, draw_items
from megac.global_vars import current_trainer, print_rank_0
from megac.optim.schedules import BatchSchedule
from megac.tokenizer.glm import GLMTokenizer

_SUFFIX = re.compile(r"\.(jsonl?|ndjson|jsonlines)$", re.IGNORECASE)
_VALIDATION = re.compile(r"(^|[-_. ])eval$")
_MAX_LOGGED_FILES = 20


def _read_ids(record: dict[str, Any], key: str, tokenizer: GLMTokenizer) -> list[int]:
    value = record.get(key)
    if isinstance(value, str):
        if not value.isascii() and re.search("[\ud800-\udfff]", value):
            raise InputError(f'"{key}" has half of a surrogate pair')
        return tokenizer.tokenize(value) if key == "prompt" else tokenizer.tokenize_plain(value)
    if not isinstance(value, list) or not all(type(token) is int for token in value):
        raise InputError(f'expected an object whose "{key}" is text or a list of ids')
    if outside := [token for token in value if not 0 <= token < tokenizer.vocab_size]:
        raise InputError(f'"{key}" has id {outside[0]}, outside the vocabulary of {tokenizer.vocab_size}')
    return value


class Pairs:
    """The pairs of some files, as ids in memory. `allow_masks` says whether a prompt may hold [MASK] itself."""

    def __init__(self, paths: Sequence[Path], tokenizer: GLMTokenizer, allow_masks: bool) -> None:
        ids, self._ends = array("i"), array("q", [0])
        for path in with_progress(paths, "reading multitask pairs"):
            for number, line in numbered_lines(path):
                record = parse_json_line(line, path, number)
                try:
                    prompt, answer = (_read_ids(record, key, tokenizer) for key in ("prompt", "answer"))
                    if not allow_masks and tokenizer.ids.mask in prompt:
                        raise InputError("a prompt with its own [MASK] needs --unified-multitask-encoding")
                except InputError as error:
                    raise InputError(f"{path}, line {number}: {error}") from None
                self._ends.extend((len(ids) + len(prompt), len(ids) + len(prompt) + len(answer)))
                ids.extend(prompt + answer)
        self.ids = np.frombuffer(ids, np.int32)
        self.sizes = np.diff(self._ends[::2]) + 2  # columns that each takes, with its mask and sop

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, item: int) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        first, middle, end = self._ends[2 * item : 2 * item + 3]
        return self.ids[first:middle], self.ids[middle:end]


def _list_files(entry: Path) -> Iterator[Path]:
    """Yields the files at any depth that are not hidden, in the order of their names."""
    if (entry / "data.mdb").exists():
        raise InputError(
            f"{entry} is an LMDB database of pickles, which can run code and which megac does not read. Convert it "
            'to JSON Lines, with {"prompt": ids, "answer": ids} for each record; docs/glm.md has a script for that'
        )
    if not entry.is_dir():
        yield entry
        return
    for path in sorted(entry.iterdir()):
        if not path.name.startswith("."):
            yield from _list_files(path)


def _starts_with_a_pair(path: Path) -> bool:
    try:
        with closing(numbered_lines(path)) as lines:
            return "prompt" in parse_json_line(next(lines, (1, ""))[1], path, 1)
    except InputError:
        return False


def _classify(file: Path, root: Path) -> str:
    names = file.relative_to(root.parent if file == root else root).parts
    stem, has_suffix = _SUFFIX.subn("", uncompressed_name(names[-1]))
    if not (has_suffix or file == root):
        if _starts_with_a_pair(file):
            raise InputError(f"{file} holds pairs, but is not named *.jsonl: rename it, or move it out of {root}")
        return "skipped"
    return "validation" if any(map(_VALIDATION.search, (*names[:-1], stem))) else "training"


def read_pairs(folder: FilePath, tokenizer: GLMTokenizer, allow_masks: bool) -> tuple[Pairs, Pairs]:
    """Returns the training and validation pairs. A file or subfolder whose name ends in `eval` is for validation."""
    if not (root := Path(folder)).exists():
        raise InputError(f"--multitask-data-path {root} does not exist")
    groups: dict[str, list[Path]] = {"training": [], "validation": [], "skipped": []}
    for file in _list_files(root):
        groups[_classify(file, root)].append(file)
    for use, files in groups.items():
        if files:
            more = f" and {len(files) - _MAX_LOGGED_FILES:,} more" * (len(files) > _MAX_LOGGED_FILES)
            print_rank_0(f"> multitask files, {use}: {', '.join(map(str, files[:_MAX_LOGGED_FILES]))}{more}")
    train, valid = (Pairs(groups[use], tokenizer, allow_masks) for use in ("training", "validation"))
    if not train:
        raise InputError(f"--multitask-data-path {root} has no training pairs: expected .jsonl files not named *_eval")
    return train, valid


class OnePairPerSlot:
    """Multitask samples with a random pair in each slot."""

    def __init__(self, pairs: Pairs, objective: Objective) -> None:
        self.pairs, self.objective, self.slots = pairs, objective, objective.aggregated_samples_per_sequence
        self.fingerprint = digest(pairs.ids, pairs.sizes, objective)

    def __len__(self) -> int:
        return max(MIN_EPOCHS * len(self.pairs) // self.slots, 1)

    def __getitem__(self, item: int) -> Sample:
        drawn = [draw_items(item * self.slots + slot, len(self.pairs)).item() for slot in range(self.slots)]
        return self.objective.lay_out_pairs([self.pairs[pair] for pair in drawn])


class PackedPairs:
    """Multitask samples with as many random pairs as fit, for --greedily-aggregate-multitask."""

    def __init__(self, pairs: Pairs, objective: Objective) -> None:
        self.pairs, self.objective = pairs, objective
        self.max_pairs = objective.seq_length // pairs.sizes.min() + 1
        self.fingerprint = digest(pairs.ids, pairs.sizes, objective, "packed")

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, item: int) -> Sample:
        drawn = draw_items(item, len(self.pairs), self.max_pairs)
        fitting = np.searchsorted(self.pairs.sizes[drawn].cumsum(), self.objective.seq_length, side="right")
        return self.objective.lay_out_pairs([self.pairs[pair] for pair in drawn[: fitting or 1]], greedy=True)


def _step_ends(args: Namespace, steps: range, trained: int, skipped: int) -> list[int]:
    """Returns the position in the dataset after each of these steps, counting skipped samples."""
    batches, skips, ends = BatchSchedule.from_args(args), args.skip_train_iteration_range or (), []
    for step in steps:
        size = batches.size(trained)
        skipped += size * sum(last - first + 1 for first, last in skips if first == step)
        trained += size
        ends.append(trained + skipped)
    return ends


def fade_schedule(args: Namespace) -> Callable[[int], float]:
    """Returns the function from a training sample's index to the probability that it comes from the second multitask
    folder. A resumed job counts on from its checkpoint, whatever the batch size was before."""
    start, length = args.multitask_data_transform_steps
    done, trained, skipped, train_iters = 0, 0, 0, args.train_iters
    if trainer := current_trainer():
        done, train_iters = trainer.iteration, trainer.train_iters
        trained, skipped = trainer.consumed_train_samples, trainer.skipped_train_samples
    last = min(start + length, train_iters or 0)
    past = _step_ends(args, range(1, min(done, last) + 1), 0, 0)
    coming = _step_ends(args, range(done + 1, last + 1), trained, skipped)

    def probability(index: int) -> float:
        step = 1 + (bisect_right(past, index) if index < trained + skipped else done + bisect_right(coming, index))
        return 1.0 if step >= start + length else max(step - start, 0) / max(length, 1)

    return probability
