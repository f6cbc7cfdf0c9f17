/* A device that has any amount of memory and computes nothing. `megac plan` runs the real step on it, in the GPU's
 * place, and reads the allocator's counts. Its addresses lead nowhere, and everything downloaded from it is zero. */
#include <string.h>

#include "kernels/kernels.h"
#include "kernels/mamba.h"

static void *allocate(size_t bytes) {
    static uintptr_t next = MG_ALIGNMENT;
    if (bytes > INTPTR_MAX - next)
        return NULL;
    next += bytes;
    return (void *)(next - bytes); // NOLINT(performance-no-int-to-ptr)
}

static void release(void *data, size_t bytes) { (void)data, (void)bytes; }
static int upload(void *to, const void *host, size_t bytes) { return (void)to, (void)host, (void)bytes, 0; }
static int download(void *host, const void *from, size_t bytes) { return (void)from, memset(host, 0, bytes), 0; }
static int synchronize(void) { return 0; }
static int sum_squares(const float *x, int64_t n, float *total) { return (void)x, (void)n, (void)total, 0; }

#define IDLE(kind) \
    static int idle_##kind(const mg_##kind##_args *args) { return (void)args, 0; }
IDLE(map)
IDLE(reduce)
IDLE(gather)
IDLE(scatter)
IDLE(random)
IDLE(gemm)
IDLE(add_norm)
IDLE(head_norm)
IDLE(rotary)
IDLE(attention)
IDLE(activation)
IDLE(loss)
IDLE(scale_rows)
IDLE(optimizer)
IDLE(conv)
IDLE(scan)
IDLE(gated_norm)

static const mg_mamba_kernels mamba = {
    .conv_forward = idle_conv,
    .conv_backward = idle_conv,
    .scan_forward = idle_scan,
    .scan_backward = idle_scan,
    .gated_norm_forward = idle_gated_norm,
    .gated_norm_backward = idle_gated_norm,
};

static const mg_kernels kernels = {
    .description = "dry",
    .has_fusions = true,
    .allocate = allocate,
    .release = release,
    .upload = upload,
    .download = download,
    .synchronize = synchronize,
    .map = idle_map,
    .reduce = idle_reduce,
    .gather_rows = idle_gather,
    .scatter_add_rows = idle_scatter,
    .random_fill = idle_random,
    .gemm = idle_gemm,
    .add_norm_forward = idle_add_norm,
    .add_norm_backward = idle_add_norm,
    .head_norm_forward = idle_head_norm,
    .head_norm_backward = idle_head_norm,
    .rotary = idle_rotary,
    .attention_forward = idle_attention,
    .attention_backward = idle_attention,
    .activation_forward = idle_activation,
    .activation_backward = idle_activation,
    .loss_forward = idle_loss,
    .loss_backward = idle_loss,
    .scale_rows = idle_scale_rows,
    .sum_squares = sum_squares,
    .optimizer_step = idle_optimizer,
    .mamba = &mamba,
};

const mg_kernels *mg_open_backend(const mg_core_api *core, int index) { return (void)core, (void)index, &kernels; }
