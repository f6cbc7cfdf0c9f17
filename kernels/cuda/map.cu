// Elementwise ops over strided operands, and random fills. Copies, casts, fills, additions, subtractions and
// multiplications of floats are vectorized along the last axis. The plain kernel does the rest.
#include "elementwise.cuh"

namespace {

struct Offsets {
    int64_t out, in[3];
};

DEVICE Offsets locate(const mg_map_args &a, int64_t element) {
    Offsets at = {};
    for (int axis = a.ndim - 1; axis >= 0; axis--) {
        const int64_t rest = axis ? element / a.shape[axis] : 0, index = element - rest * a.shape[axis];
        at.out += index * a.out.stride[axis];
#pragma unroll
        for (int k = 0; k < 3; k++)
            at.in[k] += index * a.in[k].stride[axis];
        element = rest;
    }
    return at;
}

__global__ void map_plain(const __grid_constant__ mg_map_args a, int64_t count) {
    if (global_thread() >= count)
        return;
    const Offsets at = locate(a, global_thread());
    float floats[3] = {};
    int64_t integers[3] = {};
#pragma unroll
    for (int k = 0; k < 3; k++) {
        const mg_operand &in = a.in[k];
        if (k < mg_arity(a.op) && a.integer)
            integers[k] = in.data ? mg_load_integer(in.dtype, in.data, at.in[k]) : mg_to_integer(in.value);
        else if (k < mg_arity(a.op))
            floats[k] = in.data ? read_float(in.dtype, in.data, at.in[k]) : float(in.value);
    }
    if (a.integer)
        mg_store_integer(a.out.dtype, a.out.data, at.out,
                         mg_apply_integer(a.op, integers[0], integers[1], integers[2]));
    else
        write_float(a.out.dtype, a.out.data, at.out, mg_apply_float(a.op, floats[0], floats[1], floats[2]));
}

DEVICE void fetch(const mg_operand &in, int last_axis, int64_t at, float (&values)[PACK]) {
    if (in.data && in.stride[last_axis])
        return load_floats(in.dtype, in.data, at, values);
    const float same = in.data ? read_float(in.dtype, in.data, at) : float(in.value);
#pragma unroll
    for (float &value : values)
        value = same;
}

template <mg_map_op OP> __global__ void map_packs(const __grid_constant__ mg_map_args a, int64_t count) {
    if (global_thread() * PACK >= count)
        return;
    const Offsets at = locate(a, global_thread() * PACK);
    float x[PACK], y[PACK] = {};
    fetch(a.in[0], a.ndim - 1, at.in[0], x);
    if (OP != MG_COPY)
        fetch(a.in[1], a.ndim - 1, at.in[1], y);
#pragma unroll
    for (int i = 0; i < PACK; i++)
        x[i] = mg_apply_float(OP, x[i], y[i], 0);
    store_floats(a.out.dtype, a.out.data, at.out, x);
}

bool is_vectorizable(const mg_operand &operand, int ndim) {
    bool vectorized = mg_is_float(operand.dtype) && operand.stride[ndim - 1] == 1 && aligned(operand.data);
    for (int axis = 0; axis < ndim - 1; axis++)
        vectorized &= operand.stride[axis] % PACK == 0;
    return vectorized;
}

__global__ void random_fill_plain(mg_random_args a) {
    const int64_t i = global_thread();
    if (i < a.n)
        a.out[i] = a.shift + a.scale * (a.normal ? mg_normal(a.key, i) : mg_uniform(a.key, i));
}

} // namespace

int cuda_map(const mg_map_args *a) {
    int64_t count = 1;
    for (int axis = 0; axis < a->ndim; axis++)
        count *= a->shape[axis];
    const auto packed = a->op == MG_COPY  ? map_packs<MG_COPY>
                        : a->op == MG_ADD ? map_packs<MG_ADD>
                        : a->op == MG_SUB ? map_packs<MG_SUB>
                        : a->op == MG_MUL ? map_packs<MG_MUL>
                                          : nullptr;
    bool vectorized = packed && !a->integer && a->shape[a->ndim - 1] % PACK == 0 && is_vectorizable(a->out, a->ndim);
    for (int k = 0; k < mg_arity(a->op); k++)
        vectorized &= !a->in[k].data || !a->in[k].stride[a->ndim - 1] || is_vectorizable(a->in[k], a->ndim);
    return vectorized ? launch("map_packs", packed, blocks_for(count / PACK), THREADS, 0, *a, count)
                      : launch("map_plain", map_plain, blocks_for(count), threads_for(count), 0, *a, count);
}

int cuda_random_fill(const mg_random_args *a) {
    return launch("random_fill_plain", random_fill_plain, blocks_for(a->n), THREADS, 0, *a);
}
