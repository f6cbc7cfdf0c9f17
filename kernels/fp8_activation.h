/* What mg_fp8_activation_args means, in terms of a backend's separate kernels. The CPU always runs it this way, and
 * CUDA for the shapes that its fused kernels do not take. */
#pragma once
#include "kernels.h"

static inline void *mg_or_workspace(const mg_core_api *api, void *given, mg_dtype dtype, int64_t count) {
    return given ? given : api->workspace(api, (size_t)(count * mg_dtype_size(dtype)));
}

static inline int mg_cast_output(const mg_kernels *kernels, mg_fp8_cast_args cast, const mg_activation_args *a,
                                 int64_t cols, const void *x) {
    cast.dtype = a->dtype, cast.rows = a->rows, cast.cols = cols, cast.x = x;
    return mg_fp8_outputs(&cast) ? kernels->fp8_cast(&cast) : 0;
}

static inline int mg_unfused_fp8_activation_forward(const mg_core_api *api, const mg_kernels *kernels,
                                                    const mg_fp8_activation_args *args) {
    mg_activation_args a = args->activation;
    mg_fp8_cast_args save = {a.dtype, MG_E4M3, MG_BLOCKS_1D, mg_fp8_saved_rows(&a), a.cols, a.x, args->saved};
    save.scale_inv = args->saved_scale_inv;
    if (!(a.y = mg_or_workspace(api, a.y, a.dtype, a.rows * a.cols)) || (save.q && kernels->fp8_cast(&save) < 0) ||
        kernels->activation_forward(&a) < 0)
        return -1;
    return mg_cast_output(kernels, args->y_cast, &a, a.cols, a.y);
}

static inline int mg_unfused_fp8_activation_backward(const mg_core_api *api, const mg_kernels *kernels,
                                                     const mg_fp8_activation_args *args) {
    mg_activation_args a = args->activation;
    const int64_t width = a.gate ? 2 * a.cols : a.cols;
    if (!(a.x = mg_or_workspace(api, a.x, a.dtype, a.rows * width)) ||
        !(a.y = mg_or_workspace(api, a.y, a.dtype, a.rows * a.cols)))
        return -1;
    const mg_fp8_dequantize_args restore = {
        {MG_E4M3, MG_BLOCKS_1D, args->saved, args->saved_scale_inv}, mg_fp8_saved_rows(&a), a.cols, a.dtype, a.x};
    const mg_map_args copy = {
        MG_COPY, false, 1, {a.rows * a.cols}, {a.y, 0, a.dtype, {1}}, {{(void *)args->dy, 0, a.dtype, {1}}}};
    a.skips_value = false;
    if (kernels->fp8_dequantize(&restore) < 0 || (a.y != args->dy && kernels->map(&copy) < 0) ||
        kernels->activation_backward(&a) < 0 || mg_cast_output(kernels, args->dx_cast, &a, width, a.x) < 0)
        return -1;
    return mg_cast_output(kernels, args->y_cast, &a, a.cols, a.y);
}
