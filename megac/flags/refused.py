"""Megatron's flags for features that megac lacks, each feature with the nearest thing that it has.

NAME is a switch, NAME= takes a value and NAME=... takes several. NAME=VALUE accepts that value, which turns the feature
off. A name with * stands for the feature's other settings.
"""

from fnmatch import fnmatchcase
from typing import NamedTuple


class Refusal(NamedTuple):
    feature: str
    entries: str
    nearest: str

    @property
    def reason(self) -> str:
        return f"megac does not implement {self.feature}; {self.nearest}" if self.feature else self.nearest


_OWN_LAYER = "a script can add a layer of its own (docs/extending.md)"

REFUSALS = (
    # Architectures
    Refusal(
        "linear or sparse attention",
        "experimental-attention-variant= linear-attention-* linear-conv-* linear-*-head* gdp-* *dsa-*",
        "the nearest are Mamba layers (--hybrid-layer-pattern) and --window-size",
    ),
    Refusal("this kind of attention", "softmax-type=vanilla qk-l2-norm", _OWN_LAYER),
    Refusal(
        "this activation",
        "quick-geglu glu-linear-offset=0.0 activation-func-clamp-value=",
        "the nearest is --glu-activation geglu",
    ),
    Refusal("hyper-connections", "enable-mhc-connections mhc-*", _OWN_LAYER),
    Refusal(
        "layers of different sizes",
        "heterogeneous-layers-*",
        "--hybrid-layer-pattern can leave out a layer's attention or MLP",
    ),
    Refusal("hidden state mixing", "mtp-hsm", "the nearest is plain multi-token prediction, without this flag"),
    Refusal("upcycling", "moe-use-upcycling", "a script can copy a dense MLP into each expert with load_state_dict"),
    Refusal(
        "BERT, T5, retrieval or vision models",
        """retro-add-retriever vocab-extra-ids=0 bert-* output-bert-embeddings decoder-num-layers= decoder-seq-length=
        relative-attention-* pipeline-model-parallel-split-rank= ict-* biencoder-* retriever-* indexer-*
        block-data-path= embedding-path= evidence-data-path= titles-data-path= query-in-block-prob= use-one-sent-docs
        sample-rate= vision-* dino-* swin-* img-* patch-dim= num-channels= num-classes= classes-fraction=
        data-per-class-fraction= head-lr-mult= iter-per-epoch= mask-factor= mask-type= mrope-section=...""",
        "it trains GPT, GLM and Mamba models on text",
    ),
    # Initialization and optimization
    Refusal("muP", "use-mup", "--decoupled-lr, --embedding-init-method-std and an optimizer_provider set the scales"),
    Refusal("Xavier initialization", "init-method-xavier-uniform", "the nearest is --init-method-std"),
    Refusal("QK clipping", "qk-clip qk-clip-*", "--qk-layernorm also bounds the attention logits"),
    Refusal("this way to freeze layers", "freeze-all-layers", "a model_provider can call requires_grad_(False)"),
    Refusal(
        "FP4, or FP8 outside the layers",
        "fp4-format= fp4-param-gather fp8-output-proj te-precision-config-file= *kitchen-*",
        "the nearest is --fp8-format with --first-last-layers-bf16",
    ),
    Refusal(
        "this mix of precisions",
        "fp32-residual-connection output-logit-dtype= megatron-fsdp-main-params-dtype=fp32",
        "without --bf16 and --fp16 all is fp32, and --main-params-dtype chooses that of the master weights",
    ),
    Refusal(
        "distillation or quantization",
        "logits-load-* logits-save-* export-* modelopt-*",
        "a forward_step can run a teacher from megac.load, and add a loss on its logits",
    ),
    Refusal("reinforcement learning", "perform-rl-step rl-* no-rl-* grpo-* langrl-* refit-*", "the nearest is --sft"),
    # Data and batches
    Refusal("this way to skip data", "iterations-to-skip=...", "the nearest is --skip-train-iteration-range"),
    Refusal("batch sizes that adapt to the ranks", "decrease-batch-size-if-needed", "set --global-batch-size"),
    Refusal(
        "phases of data",
        "phase-transition-iterations= override-ckpt-iteration=",
        "stop with --exit-interval, and resume with another --data-path",
    ),
    Refusal(
        "separate losses for validation sets",
        "multiple-validation-sets validation-set-names=...",
        "--valid-data-path blends them, and --skip-train evaluates a checkpoint on one",
    ),
    Refusal(
        "other formats of data, or object storage",
        "data-impl=mmap enable-msc object-storage-cache-path=",
        "it reads .bin and .idx files from a mounted file system",
    ),
    Refusal(
        "this setting of the tokenizer",
        """tokenizer-hf-no-use-fast tokenizer-metadata= tokenizer-sentencepiece-legacy allow-ambiguous-pad-tokens
        *-tokenizer-sentencepiece-ignore-extra-whitespaces""",
        "the tokenizer's own files decide its ids",
    ),
    # Memory and layout
    Refusal(
        "offloading",
        """optimizer-cpu-offload cpu-offloading-num-layers=0 fine-grained-activation-offloading offload-modules=...
        *-offload-* *-offloading-* *-cpu-offload min-offloaded-tensor-size= overlap-cpu-optimizer-d2h-h2d""",
        "--recompute-granularity, --zero-stage and --use-precision-aware-optimizer save memory",
    ),
    Refusal("weights sharded beyond tensor parallelism", "*-num-weight-shards gtp-*", "the nearest is --zero-stage 3"),
    Refusal(
        "context-parallel groups that vary with the batch",
        "hybrid-context-parallel max-seqlen-per-dp-cp-rank=",
        "the nearest is --context-parallel-size",
    ),
    Refusal("batch-invariant training", "batch-invariant-*", "a run repeats bit for bit under one layout"),
    Refusal("fake ranks", "fake-process-group lazy-mpu-init", "`megac plan` runs a step without ranks or memory"),
    # Checkpoints, faults and diagnostics
    Refusal(
        "a second kind of checkpoint",
        "non-persistent-* replication replication-*",
        "--save-retain-interval deletes the checkpoints in between, and --async-save hides their cost",
    ),
    Refusal(
        "this way to load a checkpoint",
        "ckpt-convert-* use-mp-args-from-checkpoint-args load-main-params-from-ckpt",
        "its checkpoints load under any layout, and `megac import` and `megac export` convert them",
    ),
    Refusal(
        "restarts within a job, or their monitors",
        """inprocess-* enable-ft-package calc-ft-timeouts ft-* adlr-* distributed-timeout-seconds-after-init=
        gpu-sniff-test-interval= result-rejected-tracker-filename=""",
        "--distributed-timeout-minutes ends a hung job, --exit-signal-handler saves, and a requeued job resumes",
    ),
    Refusal(
        "injected faults",
        "error-injection-rate=0 error-injection-type= fault-injector-*",
        "--rerun-mode diagnoses real ones",
    ),
    Refusal(
        "these dumps",
        """record-memory-history memory-snapshot-path= save-activations-interval= save-dgrads-interval=
        save-params-interval= save-wgrads-interval= save-tokens-per-expert-interval= dump-param-to-param-group-map=""",
        "the nearest are --log-memory-to-tensorboard, --moe-per-layer-logging and hooks (docs/hooks.md)",
    ),
    Refusal("telemetry", "otel-* run-workload-inspector-server", "the nearest are --metrics-file and --profile"),
    Refusal(
        "inference in a training job",
        """inference-* no-inference-* mamba-inference-* enable-chunked-prefill flash-decode max-tokens-to-oom=
        num-speculative-tokens= use-legacy-static-engine use-same-sampling-seed-across-dp-ranks""",
        "`megac generate` and `megac serve` have flags of their own",
    ),
    # Other spellings
    Refusal("", "yaml-cfg=", "give the settings as flags"),
    Refusal("", "batch-size=", "use --micro-batch-size"),
    Refusal("", "warmup=", "use --lr-warmup-fraction"),
    Refusal("", "model-parallel-size=", "use --tensor-model-parallel-size"),
    Refusal("", "mtp-hybrid-override-pattern=", "put it after a / in --hybrid-layer-pattern"),
    Refusal("", "mtp-standalone", "give the MTP layers a stage in --pipeline-model-parallel-layout"),
    Refusal("", "onnx-safe=", "use --no-bias-gelu-fusion for the exact GELU"),
    Refusal("", "no-weight-decay-cond-type=", "use --apply-wd-to-qk-layernorm"),
)


def flag_of(entry: str) -> str:
    return "--" + entry.partition("=")[0]


_BY_FLAG = {flag_of(entry): refusal for refusal in REFUSALS for entry in refusal.entries.split()}
_BY_PATTERN = {pattern: refusal for pattern, refusal in _BY_FLAG.items() if "*" in pattern}
# The parser has these as hidden flags, because scripts read their attributes.
ENTRIES = [entry for refusal in REFUSALS for entry in refusal.entries.split() if "*" not in entry]


def by_name(flag: str) -> Refusal | None:
    return _BY_FLAG.get(flag)


def by_pattern(flag: str) -> Refusal | None:
    """Where several patterns match, the longest beginning decides."""
    matches = [pattern for pattern in _BY_PATTERN if fnmatchcase(flag, pattern)]
    return _BY_PATTERN[max(matches, key=lambda pattern: pattern.index("*"))] if matches else None
