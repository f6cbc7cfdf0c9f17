/* The least that each kernel of a training step has to do: the arithmetic of its products, and the bytes of its large
 * operands, each read or written once. */
#pragma once
#include "kernels/mamba.h"

typedef struct {
    const char *name;
    double flops, bytes;
    int64_t shape[3]; /* the sizes that tell one call from another, then zeros */
} mg_kernel_cost;

/* X(entry, kind) for each entry whose arguments are an mg_KIND_args. */
// clang-format off
#define MG_STEP_KERNELS(X) \
    X(map, map) X(reduce, reduce) X(gather_rows, gather) X(scatter_add_rows, scatter) X(gemm, gemm) \
    X(add_norm_forward, add_norm) X(add_norm_backward, add_norm) \
    X(head_norm_forward, head_norm) X(head_norm_backward, head_norm) X(rotary, rotary) \
    X(attention_forward, attention) X(attention_backward, attention) \
    X(activation_forward, activation) X(activation_backward, activation) \
    X(loss_forward, loss) X(loss_backward, loss) X(scale_rows, scale_rows) X(optimizer_step, optimizer)
#define MG_MIXER_KERNELS(X) \
    X(conv_forward, conv) X(conv_backward, conv) X(scan_forward, scan) X(scan_backward, scan) \
    X(gated_norm_forward, gated_norm) X(gated_norm_backward, gated_norm)
// clang-format on

#define MG_DECLARE_WORK(entry, kind) mg_kernel_cost mg_work_of_##entry(const mg_##kind##_args *a);
MG_STEP_KERNELS(MG_DECLARE_WORK)
MG_MIXER_KERNELS(MG_DECLARE_WORK)
