"""Megatron's flags that megac does not implement. One is ignored if it cannot change the result, and else refused.

In the lists, NAME is a switch, NAME= takes a value and NAME=... takes several.
"""

from argparse import SUPPRESS, Action, ArgumentParser, Namespace
from collections.abc import Mapping, Sequence

from megac.errors import InputError

IGNORED = {
    "Always the case in megac": """
        deterministic-mode accumulate-allreduce-grads-in-fp32 attention-softmax-in-fp32 data-parallel-random-init
        log-batch-size-to-tensorboard no-create-attention-mask-in-dataloader moe-router-dtype=""",
    "Choice of kernels, fusions and CUDA graphs": """
        use-mcore-models use-legacy-models transformer-impl= use-flash-attn attention-backend= is-hybrid-model
        enable-experimental te-rng-tracker cuda-graph-impl= cuda-graph-scope=... enable-cuda-graph no-initialization
        use-cpu-initialization init-model-with-meta-device no-masked-softmax-fusion no-bias-dropout-fusion
        no-bias-swiglu-fusion no-rope-fusion no-gradient-accumulation-fusion no-persist-layer-norm disable-jit-fuser
        cross-entropy-loss-fusion cross-entropy-fusion-impl= use-fused-weighted-squared-relu recompute-modules=...
        apply-query-key-layer-scaling no-query-key-layer-scaling fp16-lm-cross-entropy grad-reduce-in-bf16
        fp8-interval= disable-bf16-reduced-precision-matmul use-grouped-gemm-for-shared-expert
        cuda-graph-modules=... cuda-graph-warmup-steps= external-cuda-graph optimizer-cuda-graph decode-only-cuda-graphs
        delay-offload-until-cuda-graph inference-cuda-graph-all-prefills inference-cuda-graph-max-tokens=
        inference-cuda-graph-scope= inference-dynamic-batching-num-cuda-graphs=
        inference-dynamic-batching-cuda-graph-mixed-prefill-count=
        inference-dynamic-batching-cuda-graph-sizing-distribution=""",
    "Communication overlap, buckets and backends": """
        distributed-backend= overlap-grad-reduce overlap-param-gather overlap-param-gather-with-optimizer-step
        no-delay-grad-reduce delay-param-gather no-align-grad-reduce no-align-param-gather ddp-bucket-size=
        ddp-num-buckets= ddp-average-in-collective ddp-pad-buckets-for-high-nccl-busbw tp-comm-overlap
        tp-comm-overlap-cfg= no-async-tensor-model-parallel-allreduce no-overlap-p2p-communication
        overlap-p2p-communication-warmup-flush no-scatter-gather-tensors-in-pipeline use-ring-exchange-p2p
        cp-comm-type=... defer-embedding-wgrad-compute wgrad-deferral-limit= num-distributed-optimizer-instances=
        disable-gloo-process-groups nccl-communicator-config-path=
        local_rank= local-rank= DDP-impl= use-contiguous-buffers-in-ddp overlap-moe-expert-parallel-comm
        overlap-dispatch-backward-with-experts-wgrad delay-wgrad-compute hierarchical-context-parallel-sizes=...""",
    "The data loader and host memory": """
        num-workers= no-mmap-bin-files num-dataset-builder-threads= manual-gc manual-gc-interval= no-manual-gc-eval
        empty-unused-memory-level= mmap-warmup""",
    "Checkpoint formats (megac writes safetensors)": """
        ckpt-format= dist-ckpt-format= use-dist-ckpt auto-detect-ckpt-format async-strategy= use-persistent-ckpt-worker
        dist-ckpt-strictness= dist-ckpt-optim-fully-reshardable ckpt-fully-parallel-save no-ckpt-fully-parallel-save
        ckpt-fully-parallel-load ckpt-assume-constant-structure""",
    "Logging": """
        logging-level= tensorboard-queue-size= no-barrier-with-level-1-timing no-one-logger""",
    "Settings of refused features": """
        wandb-exp-name= wandb-entity= wandb-save-dir=""",
}
# More settings of refused features, by prefix. They are ignored, since they mean nothing without their feature. Those
# of experts choose kernels, except for the few that megac.flags.experts refuses.
IGNORED_BY_PREFIX = {
    "--moe-": """
        combine-bwd-dtype deepep-num-sms dispatch-fwd-dtype enable-deepep enable-routing-replay
        expert-rank-capacity-factor flex-dispatcher-backend flex-dispatcher-num-sms grouped-gemm
        hybridep-num-blocks-permute hybridep-num-blocks-unpermute hybridep-num-sms hybridep-num-sms-preprocessing
        hybridep-pad-uneven-dispatch-inputs layer-recompute mlp-glu-interleave-size ncclep-zero-copy
        pad-expert-input-to-capacity pad-experts-for-cuda-graph-inference paged-stash
        paged-stash-buffer-size-factor-cpu paged-stash-buffer-size-factor-cuda paged-stash-page-size permute-fusion
        permute-fusion-into-hybridep router-fusion router-padding-for-fp8 router-padding-for-quantization
        router-quantile-balancing-ema routing-trace-capture-hidden-states routing-trace-capture-logits
        routing-trace-dump-weights routing-trace-max-training-iters routing-trace-path
        shared-expert-glu-interleave-size shared-expert-overlap single-grouped-bias single-grouped-weight
        token-dropping upcycling-granularity use-grouped-tensor""",
    "--fp8-": """
        quantizer-factory""",
    "--fp4-": """
        quantizer-factory recipe""",
    "--mup-": """
        attn-scale-power base-head-dim base-hidden-size embedding-mult output-mult width-mult""",
    "--fim-": """
        eod-token fragment-rate middle-token no-prefix pad-token prefix-token rate split-sample spm-rate
        suffix-token""",
    "--retro-": """
        attention-gate cyclic-train-iters encoder-attention-dropout encoder-hidden-dropout encoder-layers
        no-verify-neighbor-count num-neighbors num-retrieved-chunks return-doc-ids workdir""",
}
_PREFIXED = {prefix + rest for prefix, names in IGNORED_BY_PREFIX.items() for rest in names.split()}

# A value after = is the one that turns the feature off, and is accepted.
REFUSED = {
    "upcycling": "moe-use-upcycling",
    "this architecture": """
        mtp-hsm experimental-attention-variant= attention-output-gate no-rope-freq=
        softmax-type=vanilla window-attn-skip-freq= qk-l2-norm quick-geglu use-mup retro-add-retriever
        init-method-xavier-uniform yaml-cfg=""",
    "this number format": """
        fp8-output-proj fp4-format= fp4-param-gather fp32-residual-connection""",
    "this optimizer setting": """
        apply-wd-to-qk-layernorm decrease-batch-size-if-needed
        iterations-to-skip=...""",
    "this kind of data": """
        fim-data multiple-validation-sets eval-global-batch-size= phase-transition-iterations=
        vocab-extra-ids=0 data-impl=mmap""",
    "offloading": "optimizer-cpu-offload cpu-offloading-num-layers=0",
}
REPLACED_BY = {
    "--micro-batch-size": "batch-size=",
    "--lr-warmup-fraction": "warmup=",
    "--tensor-model-parallel-size": "model-parallel-size=",
    "--zero-stage 3": "use-torch-fsdp2 use-megatron-fsdp",
    "--tensorboard-dir": "wandb-project=",
    "--log-memory-to-tensorboard": "record-memory-history",
}


def flag_of(entry: str) -> str:
    return "--" + entry.partition("=")[0]


_REASONS = {
    flag_of(entry): reason.format(name)
    for reason, table in (("megac does not implement {}", REFUSED), ("use {}", REPLACED_BY))
    for name, entries in table.items()
    for entry in entries.split()
}


def add_flags(parser: ArgumentParser) -> None:
    """Adds the flags as hidden ones, because scripts read their attributes."""
    group = parser.add_argument_group()
    for entry in " ".join([*IGNORED.values(), *REFUSED.values(), *REPLACED_BY.values()]).split():
        name, takes_value, value = entry.partition("=")
        if value == "...":
            group.add_argument(f"--{name}", nargs="+", help=SUPPRESS)
        elif takes_value:
            kind = int if value.isdigit() else str
            group.add_argument(f"--{name}", type=kind, default=kind(value) if value else None, help=SUPPRESS)
        elif name.startswith("no-"):
            group.add_argument(f"--{name}", action="store_false", dest=name[3:].replace("-", "_"), help=SUPPRESS)
        else:
            group.add_argument(f"--{name}", action="store_true", help=SUPPRESS)


def first_unknown(unparsed: Sequence[str]) -> str | None:
    """Returns the first unparsed word that is neither a flag of IGNORED_BY_PREFIX nor the value of one."""
    is_prefixed = False
    for word in unparsed:
        if word.startswith("--"):
            is_prefixed = word.partition("=")[0] in _PREFIXED
        if not is_prefixed:
            return word.partition("=")[0] if word.startswith("--") else word or "''"
    return None


def refuse_unimplemented(args: Namespace, given: Mapping[str, Action]) -> None:
    for name, action in given.items():
        if name in _REASONS and getattr(args, action.dest) not in (action.default, ""):
            raise InputError(f"{name} is refused: {_REASONS[name]}")
