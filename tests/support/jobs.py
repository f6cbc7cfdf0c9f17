"""Runs an example script in this process, by default as a tiny job on the recorded corpus."""

import runpy
import shlex
from pathlib import Path

from safetensors.numpy import load_file

from megac.commands.pretrain import script_of
from megac.training import pretrain

MEGATRON = Path(__file__).parents[1] / "data" / "megatron"


def words(*flags):
    """Builds an argv. A string is split as a shell would, a list gives a word per item, and a path is one word."""
    return [
        word
        for part in flags
        for word in (
            shlex.split(part) if isinstance(part, str) else map(str, part if isinstance(part, list) else [part])
        )
    ]


TOKENIZER = words("--tokenizer-type GPT2BPETokenizer --vocab-file", MEGATRON / "vocab.json")
TOKENIZER += words("--merge-file", MEGATRON / "merges.txt")
DATA = words("--data-path", MEGATRON / "corpus_text_document", "--split 80,15,5")
MODEL = words("--num-layers 2 --hidden-size 32 --num-attention-heads 4 --seq-length 16 --max-position-embeddings 32")
RUN = words("--micro-batch-size 2 --global-batch-size 4 --train-iters 4 --lr 1e-2 --eval-iters 0 --log-interval 1")
# A repeated flag keeps its last value, so what follows these overrides them.
TINY = words(TOKENIZER, DATA, MODEL, RUN, "--device cpu")
_FUSED_NORMS = {
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "mlp.linear_fc1.layer_norm_": "pre_mlp_layernorm.",
}


def recorded_weights(name):
    """Loads weights that Megatron saved, under megac's parameter names."""
    weights = load_file(MEGATRON / name)
    for fused, own in _FUSED_NORMS.items():
        weights = {key.replace(fused, own): value for key, value in weights.items()}
    return weights


def example(family="gpt"):
    """Returns the globals of an example script."""
    return runpy.run_path(str(script_of(family)))


def train(*flags, family="gpt", base=TINY, **replaced):
    """Returns (model, history), with one history record for each step. Keywords replace the script's functions."""
    script = example(family) | replaced
    functions = (script[name] for name in ("train_valid_test_datasets_provider", "model_provider", "forward_step"))
    return pretrain(*functions, argv=words(base, *flags))


def curve(history, keys=("iteration", "lm loss", "grad norm", "learning rate", "loss scale")):
    """Returns the metrics that must be equal in two runs of the same job."""
    return [tuple(record.get(key) for key in keys) for record in history]
