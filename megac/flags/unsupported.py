"""Megatron's flags that megac ignores, since they can change neither a result nor a safety check.

In the lists, NAME is a switch, NAME= takes a value and NAME=... takes several.
"""

from argparse import SUPPRESS, ArgumentParser

from megac.flags import refused

IGNORED = {
    "Always the case in megac": """
        deterministic-mode accumulate-allreduce-grads-in-fp32 attention-softmax-in-fp32 data-parallel-random-init
        log-batch-size-to-tensorboard no-create-attention-mask-in-dataloader moe-router-dtype=
        megatron-fsdp-main-grads-dtype= megatron-fsdp-grad-comm-dtype= ddp-reduce-scatter-with-fp32-accumulation
        ddp-param-name-patterns-for-fp32-local-accumulation=... disable-msc""",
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
        inference-dynamic-batching-cuda-graph-sizing-distribution= flash-attention-version= fused-residual-rmsnorm
        use-te-activation-func use-transformer-engine-op-fuser use-grouped-gemm-for-dense-mlp mlp-chunks-for-training=
        mlp-chunks-for-prefill= no-gradient-reduce-div-fusion use-gigatoken train-sync-interval=""",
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
    "NCCL's buffers and streams, and the overlap of tensor parallelism": """
        use-nccl-ub use-sharp sharp-enabled-group= disable-symmetric-registration symmetric-ar-type=
        nccl-all-reduce-for-prefill high-priority-stream-groups=... high-priority-a2a-comm-stream
        create-all-gather-group pipeline-model-parallel-comm-backend= disable-align-grad-reduce
        ep-overlap-early-attn-memory-release reuse-grad-buf-for-mxfp8-param-ag tp-comm-bootstrap-backend=
        tp-comm-overlap-rs-dgrad no-tp-comm-bulk-dgrad no-tp-comm-bulk-wgrad no-tp-comm-overlap-ag no-tp-comm-overlap-rs
        no-tp-comm-split-ag no-tp-comm-split-rs disable-tp-comm-bulk-dgrad disable-tp-comm-bulk-wgrad
        disable-tp-comm-overlap-ag disable-tp-comm-overlap-rs disable-tp-comm-split-ag disable-tp-comm-split-rs""",
    "FSDP's buffers and hybrid sharding (ZeRO shards over all replicas)": """
        megatron-fsdp-version= fsdp-double-buffer fsdp-manual-registration fsdp-db-use-persist-buf-on-alloc-fail
        megatron-fsdp-max-pool-double-buffer megatron-fsdp-enable-fine-grained-param-gather keep-fp8-transpose-cache
        suggested-communication-unit-size= outer-dp-sharding-strategy= enable-full-sharding-in-hsdp""",
    "The data loader and host memory": """
        num-workers= no-mmap-bin-files num-dataset-builder-threads= manual-gc manual-gc-interval= no-manual-gc-eval
        empty-unused-memory-level= mmap-warmup disable-manual-gc-eval dataloader-fast-cache-load
        dataloader-defer-npy-index-mmap per-dataset-sequences-path= exit-signal-handler-for-dataloader
        exit-signal-handler-for-training no-pin-cpu-grads no-pin-cpu-params no-clone-scatter-output-in-embedding
        disable-clone-scatter-output-in-embedding""",
    "Checkpoint formats (megac writes safetensors)": """
        ckpt-format= dist-ckpt-format= use-dist-ckpt auto-detect-ckpt-format async-strategy= use-persistent-ckpt-worker
        dist-ckpt-strictness= dist-ckpt-optim-fully-reshardable ckpt-fully-parallel-save no-ckpt-fully-parallel-save
        ckpt-fully-parallel-load ckpt-assume-constant-structure ckpt-fully-parallel-load-exchange-algo=
        ckpt-fully-parallel-load-per-rank-objects ckpt-fully-parallel-load-process-group=
        ckpt-fully-parallel-save-process-group= ckpt-pg-tensors-cache-create ckpt-pg-tensors-cache-path=
        ckpt-drop-redundant-extra-state async-ckpt-cpu-priority= async-ckpt-io-priority= async-ckpt-use-cpu-shm
        dist-ckpt-workers= dist-ckpt-save-pre-mcore-014 distrib-optim-fully-reshardable-mem-efficient
        no-ckpt-load-validate-sharding-integrity disable-ckpt-load-validate-sharding-integrity
        no-strict-fsdp-dtensor-load disable-strict-fsdp-dtensor-load no-save-tokenizer-assets
        disable-save-tokenizer-assets no-use-tokenizer-model-from-checkpoint-args
        disable-use-tokenizer-model-from-checkpoint-args""",
    "Options of PyTorch's profiler and flight recorder": """
        use-pytorch-profiler pytorch-profiler-collect-callstack pytorch-profiler-collect-chakra
        pytorch-profiler-collect-shapes record-shapes nvtx-ranges flight-recorder-dump-path=
        flight-recorder-include-stack-trace flight-recorder-trace-buffer-size= no-flight-recorder-dump-on-timeout
        no-flight-recorder-extra-dump-on-exec no-flight-recorder-include-only-active
        disable-flight-recorder-dump-on-timeout disable-flight-recorder-extra-dump-on-exec
        disable-flight-recorder-include-only-active""",
    "Logs that megac does not write": """
        log-energy log-device-memory-used log-max-attention-logit log-straggler disable-straggler-on-startup
        straggler-ctrlr-port= straggler-minmax-count= config-logger-dir= enable-one-logger one-logger-async
        one-logger-entity= one-logger-project= one-logger-run-name= app-tag-run-name= app-tag-run-version=""",
    "Logging": """
        logging-level= tensorboard-queue-size= no-barrier-with-level-1-timing no-one-logger""",
}
# Settings of refused features, by prefix. They are ignored, since they mean nothing without their feature. Those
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
    "--retro-": """
        attention-gate cyclic-train-iters encoder-attention-dropout encoder-hidden-dropout encoder-layers
        no-verify-neighbor-count num-neighbors num-retrieved-chunks return-doc-ids workdir""",
}
PREFIXED = {prefix + rest for prefix, names in IGNORED_BY_PREFIX.items() for rest in names.split()}


def add_flags(parser: ArgumentParser) -> None:
    """Adds the ignored and the refused flags as hidden ones, because scripts read their attributes."""
    group = parser.add_argument_group()
    for entry in (*" ".join(IGNORED.values()).split(), *refused.ENTRIES):
        name, takes_value, value = entry.partition("=")
        if value == "...":
            group.add_argument(f"--{name}", nargs="+", help=SUPPRESS)
        elif takes_value:
            kind = int if value.isdigit() else float if value[:1].isdigit() else str
            group.add_argument(f"--{name}", type=kind, default=kind(value) if value else None, help=SUPPRESS)
        elif name.startswith("no-"):
            group.add_argument(f"--{name}", action="store_false", dest=name[3:].replace("-", "_"), help=SUPPRESS)
        else:
            group.add_argument(f"--{name}", action="store_true", help=SUPPRESS)
