// Selects the grouped GEMM's kernel. MEGAC_CUDA_EXPERTS names the most specialized kernel allowed.
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#include <array>
#include <map>

#include "experts.cuh"
#include "kernels/cuda/hopper.cuh"

namespace experts {
namespace {

const char *const NAMES[] = {"plain", "mma", "hopper"};

Kernel kernel_limit() {
    const char *name = getenv("MEGAC_CUDA_EXPERTS");
    for (const Kernel kernel : {HOPPER, MMA, PLAIN})
        if (!name || !*name || !strcmp(name, NAMES[kernel]))
            return kernel;
    core->fail(MG_EVALUE, "MEGAC_CUDA_EXPERTS is '%s', expected hopper, mma or plain", name);
    return FAILED;
}

bool fits_tensor_cores(const mg_grouped_gemm_args &g) {
    return g.dtype != MG_F32 && (g.n | g.k) % PACK == 0 && aligned(g.a, g.b, g.c, g.bias, g.hidden);
}
bool fits_tensor_cores(const mg_grouped_wgrad_args &g) {
    return g.dtype != MG_F32 && (g.m | g.n) % PACK == 0 && aligned(g.a, g.b, g.c);
}

// The options that choose among a kernel's paths. Each combination gets a self-check before its first use.
int options_of(const mg_grouped_gemm_args &g) {
    return g.gathers | g.trans_b << 1 | !!g.bias << 2 | g.epilogue << 3 | !!g.gate << 5;
}
int options_of(const mg_grouped_wgrad_args &g) { return g.gathers_a; }

template <class Args> int passes_self_check(Kernel kernel, const Args &g) {
    static auto &verdicts = *new std::map<std::array<int, 5>, int>;
    const std::array<int, 5> key = {kernel, g.dtype, g.fp8_a.format, g.fp8_a.scaling, options_of(g)};
    if (const auto found = verdicts.find(key); found != verdicts.end())
        return found->second;
    // Waits first, so that an earlier kernel's fault is not blamed on this check.
    const int same = cuda_synchronize() < 0 ? -1 : agrees_with_plain(kernel, g);
    if (same == 0)
        fprintf(stderr,
                "megac: the experts' %s kernel disagrees with the plain one on this GPU. Using a slower kernel for "
                "this GEMM. Please report this.\n",
                NAMES[kernel]);
    return same < 0 ? -1 : verdicts[key] = same;
}

template <class Args> int dispatch(const Args &g) {
    int kernel = mg_min(kernel_limit(), !fits_tensor_cores(g) ? PLAIN : is_sm90() ? HOPPER : MMA), passed = 0;
    while (kernel > PLAIN && !(passed = passes_self_check(Kernel(kernel), g)))
        kernel--;
    return kernel == FAILED || passed < 0 || run(Kernel(kernel), g, INT_MAX) < 0 ? -1 : 0;
}

} // namespace
} // namespace experts

int cuda_grouped_gemm(const mg_grouped_gemm_args *a) { return experts::dispatch(*a); }
int cuda_grouped_wgrad(const mg_grouped_wgrad_args *a) { return experts::dispatch(*a); }
