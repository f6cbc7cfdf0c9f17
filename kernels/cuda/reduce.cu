// Reductions along an axis. A long axis is split into parts, whose partial results a second kernel reduces in order.
#include "elementwise.cuh"

namespace {

// ---- Sums of columns ----

// `partials` is [outer, gridDim.y, inner].
template <class T, int N> __global__ void column_sums(mg_reduce_args a, unsigned tiles, float *partials) {
    constexpr int UNROLL = 4;
    const int64_t outer = blockIdx.x / tiles, column = (int64_t(blockIdx.x % tiles) * WARP + threadIdx.x) * N;
    const int64_t step = gridDim.y * blockDim.y;
    float sums[N] = {};
    for (int64_t row = blockIdx.y * blockDim.y + threadIdx.y; column < a.inner && row < a.n; row += UNROLL * step) {
        Pack<T, N> x[UNROLL] = {};
#pragma unroll
        for (int k = 0; k < UNROLL; k++)
            if (row + k * step < a.n)
                x[k] = load<T, N>(a.in, (outer * a.n + row + k * step) * a.inner + column);
#pragma unroll
        for (int i = 0; i < UNROLL * N; i++)
            sums[i % N] += x[i / N][i % N];
    }
    reduce_slices<SLICES>(sums);
    if (threadIdx.y == 0 && column < a.inner)
        store<float>(partials, (outer * gridDim.y + blockIdx.y) * a.inner + column, sums);
}

__global__ void __launch_bounds__(1024) reduce_partials_kernel(const __grid_constant__ Partials s, unsigned tiles) {
    const int64_t outer = blockIdx.x / tiles, column = int64_t(blockIdx.x % tiles) * WARP + threadIdx.x;
    const int64_t width = gridDim.y * s.cols, at = outer * s.cols + column;
    void *total = s.totals[blockIdx.y];
    const bool active = total && column < s.cols;
    float sum[1] = {};
#pragma unroll 8
    for (int part = threadIdx.y; part < (active ? s.parts : 0); part += blockDim.y)
        sum[0] += s.values[(outer * s.parts + part) * width + blockIdx.y * s.cols + column];
    reduce_slices<WARP>(sum);
    if (threadIdx.y == 0 && active)
        write_float(s.dtype, total, at,
                    int(blockIdx.y) < s.accumulated_lists ? read_float(s.dtype, total, at) + sum[0] : sum[0]);
}

int sum_columns(const mg_reduce_args &a) {
    return with_type_and_width(a.dtype, a.inner % PACK == 0 && aligned(a.in), [&](auto type, auto width) {
        const int64_t tiles = mg_ceil_div(a.inner, WARP * width), wanted = 4 * gpu.sm_count;
        const int parts = int(mg_min(mg_ceil_div(a.n, 8 * SLICES), mg_max(1, wanted / (a.outer * tiles))));
        float *values = workspace<float>(a.outer * parts * a.inner);
        const dim3 grid(a.outer * tiles, parts), block(WARP, mg_min(SLICES, mg_ceil_div(a.n, 4)));
        if (!values || launch("column_sums", column_sums<decltype(type), width>, grid, block, 0, a, tiles, values) < 0)
            return -1;
        return reduce_partials({values, parts, 1, a.inner, {a.out}, a.outer, a.out_dtype, a.accumulate});
    });
}

// ---- Everything else: a block for each part of each result ----

template <class V> struct Candidate {
    V value;
    int64_t index; // negative: none yet
};

template <class V> DEVICE Candidate<V> combine(mg_reduce_op op, Candidate<V> a, Candidate<V> b) {
    if (a.index < 0 || b.index < 0)
        return a.index < 0 ? b : a;
    const Candidate<V> first = a.index < b.index ? a : b, second = a.index < b.index ? b : a;
    if constexpr (std::is_same_v<V, float>) {
        if (op == MG_SUM)
            return {first.value + second.value, first.index};
        return mg_beats(op, second.value, first.value) ? second : first;
    } else {
        if (op == MG_SUM)
            return {mg_apply_integer(MG_ADD, first.value, second.value, 0), first.index};
        return (op == MG_MIN ? second.value < first.value : second.value > first.value) ? second : first;
    }
}

// out [outer * inner, gridDim.y].
template <class V> __global__ void reduce_plain(mg_reduce_args a) {
    constexpr bool FLOATS = std::is_same_v<V, float>;
    __shared__ Candidate<V> warps[SLICES];
    const int64_t first = blockIdx.x / a.inner * a.n * a.inner + blockIdx.x % a.inner;
    Candidate<V> best = {0, -1};
    for (int64_t i = blockIdx.y * blockDim.x + threadIdx.x; i < a.n; i += gridDim.y * blockDim.x) {
        const int64_t at = first + i * a.inner;
        best =
            combine(a.op, best, {FLOATS ? V(read_float(a.dtype, a.in, at)) : V(mg_load_integer(a.dtype, a.in, at)), i});
    }
    for (int distance = 1; distance < WARP && distance < a.n; distance *= 2)
        best = combine(
            a.op, best,
            {__shfl_xor_sync(ALL_LANES, best.value, distance), __shfl_xor_sync(ALL_LANES, best.index, distance)});
    if (threadIdx.x % WARP == 0)
        warps[threadIdx.x / WARP] = best;
    __syncthreads();
    if (threadIdx.x)
        return;
    for (unsigned warp = 1; warp < blockDim.x / WARP; warp++)
        best = combine(a.op, best, warps[warp]);
    const int64_t at = int64_t(blockIdx.x) * gridDim.y + blockIdx.y;
    if (a.op == MG_ARGMAX || !FLOATS)
        mg_store_integer(a.out_dtype, a.out, at, a.op == MG_ARGMAX ? best.index : int64_t(best.value));
    else
        write_float(a.out_dtype, a.out, at, float(best.value) + (a.accumulate ? read_float(MG_F32, a.out, at) : -0.f));
}

int reduce_generic(const mg_reduce_args &a, int parts) {
    return launch("reduce_plain", mg_is_float(a.dtype) ? reduce_plain<float> : reduce_plain<int64_t>,
                  dim3(a.outer * a.inner, parts), threads_for(mg_ceil_div(a.n, 4)), 0, a);
}

} // namespace

int reduce_partials(const Partials &s) {
    const unsigned tiles = mg_ceil_div(s.cols, WARP);
    return launch("reduce_partials", reduce_partials_kernel, dim3(s.outer * tiles, s.lists),
                  dim3(WARP, mg_min(WARP, mg_ceil_div(s.parts, 4))), 0, s, tiles);
}

int cuda_reduce(const mg_reduce_args *a) {
    const int64_t results = a->outer * a->inner;
    if (a->op == MG_SUM && mg_is_float(a->dtype) && a->inner > 1)
        return sum_columns(*a);
    if (results > INT32_MAX)
        return core->fail(MG_EVALUE, "a reduction on CUDA gives at most 2^31 results, not %lld", (long long)results);
    const int parts = int(mg_min(a->n / (32 * THREADS), 8 * gpu.sm_count / results));
    if (a->op == MG_ARGMAX || parts < 2)
        return reduce_generic(*a, 1);
    mg_reduce_args first = *a, second = *a;
    second.dtype = first.out_dtype = mg_is_float(a->dtype) ? MG_F32 : MG_I64;
    second.in = first.out = workspace<int64_t>(results * parts);
    first.accumulate = false;
    second.outer = results;
    second.n = parts;
    second.inner = 1;
    return !first.out || reduce_generic(first, parts) < 0 ? -1 : reduce_generic(second, 1);
}
