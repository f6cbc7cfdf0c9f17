"""With an unexpected value anywhere in the manifest's state, a resumed job either runs or raises an InputError."""

import copy
import json
from collections import Counter

import pytest
from support.faults import ODD_VALUES
from support.jobs import train, words

import megac

JOB = "--num-layers 1 --fp16 --initial-loss-scale 16 --lr-warmup-iters 1 --eval-iters 1 --train-iters 3"


def paths_in(record, above=()):
    for key, value in record.items():
        yield (*above, key)
        yield from paths_in(value, (*above, key)) if isinstance(value, dict) else ()


def with_value(record, path, value):
    inner = record = copy.deepcopy(record)
    for key in path[:-1]:
        inner = inner[key]
    inner[path[-1]] = value
    return record


@pytest.mark.parametrize("stride", [43, pytest.param(1, marks=pytest.mark.long)])
def test_a_damaged_state_is_read_or_refused(tmp_path, stride, tally):
    train(JOB, "--exit-interval 2 --save", tmp_path)
    manifest = tmp_path / "iter_0000002" / "checkpoint.json"
    record, outcomes = json.loads(manifest.read_text()), Counter()
    paths = paths_in({key: record[key] for key in ("iteration", "state", "optimizer", "tokenizer")})
    cases = [(path, value) for path in paths for value in (*ODD_VALUES, 10**400)]
    for path, value in cases[::stride]:
        manifest.write_text(json.dumps(with_value(record, path, value)))
        try:
            train(JOB, words("--use-checkpoint-opt_param-scheduler --load", tmp_path))
            outcomes["read"] += 1
        except megac.InputError:
            outcomes["refused"] += 1
        except Exception as error:
            outcomes[f"{path} = {value!r:.20}: {error!r}"] += 1
    tally(outcomes)
    assert outcomes.keys() == {"read", "refused"}, "\n".join(outcomes)
