#include "fp8.h"

#include <stdlib.h>

/* ---- The state ---- */

static void hold_operand(mg_fp8_operand *holder, mg_fp8_operand operand) {
    mg_hold(&holder->data, operand.data);
    mg_hold(&holder->scale_inv, operand.scale_inv);
    holder->scaling = operand.scaling;
}

void mg_hold_fp8(mg_fp8_tensor *holder, mg_fp8_tensor t) {
    hold_operand(&holder->q, t.q);
    hold_operand(&holder->transposed, t.transposed);
    mg_hold(&holder->amax, t.amax);
}

void mg_drop_fp8_weight(mg_fp8_state *state) {
    mg_hold(&state->source, NULL);
    mg_hold_fp8(&state->weight, (mg_fp8_tensor){0});
}

mg_fp8_state *mg_retain_fp8(mg_fp8_state *state) {
    if (state)
        state->refs++;
    return state;
}

void mg_release_fp8(mg_fp8_state *state) {
    if (!state || --state->refs)
        return;
    mg_drop_fp8_weight(state);
    mg_release(state->amax);
    mg_release(state->scales);
    free(state);
}

int mg_check_fp8(const char *op, const mg_fp8_state *state, const mg_tensor *weight) {
    if (weight->dtype != MG_BF16)
        return mg_refuse(MG_ETYPE, "%s: FP8 needs a weight in bfloat16, not %s", op, mg_dtype_name(weight->dtype));
    const int64_t inputs = mg_cols(weight), outputs = weight->shape.dim[weight->shape.ndim - 2];
    if (!inputs || !outputs || inputs % MG_FP8_ALIGNMENT || outputs % MG_FP8_ALIGNMENT)
        return mg_refuse(MG_EVALUE, "%s: FP8 needs widths that are multiples of %d, but the weight has shape %s", op,
                         MG_FP8_ALIGNMENT, mg_shape_str(weight->shape).text);
    if (state->amax && mg_device_of(state->amax) != mg_device_of(weight))
        return mg_refuse(MG_EVALUE, "%s: the FP8 scales are on another device than the weight", op);
    const char *reason = mg_why_no_fp8(mg_device_of(weight), state->blockwise);
    return reason ? mg_refuse(MG_EDEVICE, "%s", reason) : 0;
}

const char *mg_why_no_fp8(const mg_device *device, bool blockwise) {
    return device->kernels->why_no_fp8 ? device->kernels->why_no_fp8(blockwise ? MG_BLOCKS_1D : MG_PER_TENSOR) : NULL;
}

/* ---- Amaxes ---- */

static mg_tensor *zero_amax(const mg_tensor *t) { return mg_full(mg_device_of(t), MG_F32, MG_SCALAR_SHAPE, 0); }

int mg_prepare_amax(mg_tensor *t, float **amax) {
    mg_hold(&t->storage->amax, zero_amax(t));
    *amax = mg_data(t->storage->amax);
    return *amax ? 0 : -1;
}

mg_tensor *mg_amax_of(const mg_tensor *x) {
    const mg_storage *storage = x->storage;
    if (storage->amax && !storage->version && !storage->is_exported && storage->elements == mg_numel(x))
        return mg_scoped(mg_retain(storage->amax));
    mg_tensor *amax = zero_amax(x);
    const mg_fp8_amax_args args = {x->dtype, mg_numel(x), mg_data(x), mg_data(amax)};
    return !amax || mg_kernels_of(x)->fp8_amax(&args) < 0 ? NULL : amax;
}

/* ---- Casts ---- */

const mg_tensor *mg_fp8_aligned(const mg_tensor *t) {
    return t && (uintptr_t)mg_data(t) % MG_FP8_ALIGNMENT ? mg_copy_as(mg_detach(t), t->dtype) : t;
}

static int allocate(mg_fp8_operand *out, mg_device *device, const mg_fp8_cast_args *args, int64_t rows, int64_t cols) {
    out->scaling = args->scaling;
    out->data = mg_empty(device, args->format, MG_SHAPE(mg_fp8_stored_rows(args->scaling, rows), cols));
    out->scale_inv = mg_empty(device, MG_F32, MG_SHAPE(mg_fp8_scale_count(args->scaling, rows, cols)));
    return out->data && out->scale_inv ? 0 : -1;
}

int mg_prepare_fp8_cast(const mg_fp8_state *state, mg_fp8_role role, const mg_tensor *x, int options,
                        mg_fp8_tensor *out, mg_fp8_cast_args *args) {
    const mg_fp8_scaling blocks = role == MG_FP8_WEIGHT ? MG_BLOCKS_2D : MG_BLOCKS_1D;
    const int64_t rows = mg_rows(x), cols = mg_cols(x);
    *args = (mg_fp8_cast_args){
        .dtype = x->dtype,
        .format = state->hybrid && role == MG_FP8_GRAD ? MG_E5M2 : MG_E4M3,
        .scaling = state->blockwise ? blocks : MG_PER_TENSOR,
        .rows = rows,
        .cols = cols,
        .scale = state->scales ? mg_data_at(state->scales, role) : NULL,
        .scale_from_amax = mg_needs_amax(state) ? mg_data(out->amax) : NULL,
        .amax = state->amax && !(options & MG_FP8_AGAIN) ? mg_data_at(state->amax, role) : NULL,
    };
    out->q = out->transposed = (mg_fp8_operand){0};
    if ((options & MG_FP8_Q && allocate(&out->q, mg_device_of(x), args, rows, cols) < 0) ||
        (options & MG_FP8_TRANSPOSED &&
         allocate(&out->transposed, mg_device_of(x), args, cols, mg_fp8_padded(rows)) < 0))
        return -1;
    args->q = mg_data(out->q.data);
    args->transposed = mg_data(out->transposed.data);
    args->scale_inv = mg_data(out->q.scale_inv);
    args->transposed_scale_inv = mg_data(out->transposed.scale_inv);
    return 0;
}

int mg_fp8_cast(const mg_fp8_state *state, mg_fp8_role role, const mg_tensor *x, int options, mg_fp8_tensor *out) {
    mg_fp8_cast_args args;
    if (!(x = mg_fp8_aligned(x)) || (mg_needs_amax(state) && !out->amax && !(out->amax = mg_amax_of(x))) ||
        mg_prepare_fp8_cast(state, role, x, options, out, &args) < 0)
        return -1;
    args.x = mg_data(x);
    return mg_kernels_of(x)->fp8_cast(&args);
}

static bool is_cached(const mg_fp8_state *state, const mg_tensor *weight) {
    const mg_tensor *source = state->source;
    return source && source->storage == weight->storage && source->offset == weight->offset &&
           mg_same_shape(source->shape, weight->shape) && state->source_version == weight->storage->version;
}

int mg_cache_fp8_weight(mg_fp8_state *state, const mg_tensor *weight, mg_fp8_tensor cast) {
    mg_hold_fp8(&state->weight, cast);
    mg_hold(&state->source, mg_detach(weight));
    state->source_version = weight->storage->version;
    return state->source ? 0 : -1;
}

/* Another library's writes do not increase a version, so a weight that one can reach is cast each time. */
int mg_fp8_weight(mg_fp8_state *state, const mg_tensor *weight, int options, mg_fp8_tensor *out) {
    const bool is_private = !weight->storage->is_exported && !weight->storage->deleter;
    const bool caches = is_private && state->caches_weight;
    if (is_private && is_cached(state, weight)) {
        *out = state->weight;
        return 0;
    }
    mg_drop_fp8_weight(state);
    *out = (mg_fp8_tensor){0};
    if (mg_fp8_cast(state, MG_FP8_WEIGHT, weight, caches ? MG_FP8_Q | MG_FP8_TRANSPOSED : options, out) < 0)
        return -1;
    return caches ? mg_cache_fp8_weight(state, weight, *out) : 0;
}

/* ---- The GEMM ---- */

mg_fp8_matrix mg_fp8_matrix_of(mg_fp8_operand operand) {
    return (mg_fp8_matrix){operand.data->dtype, operand.scaling, mg_data(operand.data), mg_data(operand.scale_inv)};
}

int mg_fp8_gemm(mg_tensor *c, mg_fp8_operand a, mg_fp8_operand b, mg_fp8_gemm_args options) {
    if (!c)
        return -1;
    options.a = mg_fp8_matrix_of(a);
    options.b = mg_fp8_matrix_of(b);
    options.m = mg_rows(c);
    options.n = mg_cols(c);
    options.k = mg_cols(a.data);
    options.out_dtype = c->dtype;
    options.c = mg_data(c);
    if (mg_max(mg_max(options.m, options.n), options.k) > INT32_MAX)
        return mg_refuse(MG_EVALUE, "FP8 GEMM: a side of %s is above 2^31", mg_shape_str(c->shape).text);
    return mg_kernels_of(c)->fp8_gemm(&options);
}
