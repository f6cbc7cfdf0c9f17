// Sorting the slots by expert, and summing each token's rows. Every output has one writer, so there are no atomics.
#include "kernels/cuda/elementwise.cuh"

namespace {

// Block e places expert e's slots. Each warp reads its share of all the ids twice: to count those below and equal to e,
// and then to place the equal ones in order. The ids are small beside the rows, and stay in the L2 cache.
__global__ void __launch_bounds__(1024) sort_by_expert(const mg_expert_sort_args a, int slots, int share) {
    constexpr int UNROLL = 8;
    __shared__ int counts[WARP][2];
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, end = min((warp + 1) * share, slots);
    const int capacity = int(a.rows.capacity);
    const unsigned expert = blockIdx.x, experts = a.rows.experts;
    const auto each_slot = [&](auto visit) {
        for (int first = warp * share; first < end; first += UNROLL * WARP) {
            unsigned local[UNROLL];
#pragma unroll
            for (int i = 0, slot = first + lane; i < UNROLL; i++, slot += WARP) {
                const int id = slot < end ? a.ids[slot] : -1;
                local[i] = id < a.first_expert ? experts : id - a.first_expert;
            }
#pragma unroll
            for (int i = 0; i < UNROLL; i++)
                visit(first + i * WARP + lane, local[i]);
        }
    };
    int below = 0, equal = 0;
    each_slot([&](int, unsigned local) { below += local < expert, equal += local == expert; });
    const auto add = [](int x, int y) { return x + y; };
    below = warp_reduce(below, add), equal = warp_reduce(equal, add);
    if (lane == 0)
        counts[warp][0] = below, counts[warp][1] = equal;
    __syncthreads();
    int next =
        warp_reduce(lane < int(blockDim.x) / WARP ? counts[lane][0] + (lane < warp ? counts[lane][1] : 0) : 0, add);
    if (threadIdx.x == 0)
        a.rows.offsets[expert] = min(next, capacity);
    if (threadIdx.x == blockDim.x - 1 && expert == experts - 1)
        a.rows.offsets[experts] = min(next + equal, capacity);
    each_slot([&](int slot, unsigned local) {
        const unsigned mine = __ballot_sync(ALL_LANES, local == expert);
        const int row = next + __popc(mine & ((1u << lane) - 1));
        if (local == expert && row < capacity) {
            a.rows.row[slot] = row;
            a.rows.token[row] = slot / a.rows.top_k;
            a.rows.expert[row] = expert;
            a.rows.weight[row] = a.weights[slot];
        } else if (local == expert || (expert == 0 && local >= experts && slot < end)) {
            a.rows.row[slot] = -1;
        }
        next += __popc(mine);
    });
}

template <class T, int N> __global__ void __launch_bounds__(THREADS) combine(const mg_combine_args a) {
    constexpr int UNROLL = 4;
    const int64_t token = global_thread() / (a.cols / N), column = global_thread() % (a.cols / N) * N;
    if (token >= a.rows.tokens)
        return;
    const int32_t *rows = a.rows.row + token * a.rows.top_k;
    float sums[N] = {};
    for (int first = 0; first < a.rows.top_k; first += UNROLL) {
        Pack<T, N> in[UNROLL] = {};
#pragma unroll
        for (int j = 0; j < UNROLL; j++)
            if (const int row = first + j < a.rows.top_k ? rows[first + j] : -1; row >= 0)
                in[j] = load<T, N>(a.in, row * a.cols + column);
#pragma unroll
        for (int i = 0; i < UNROLL * N; i++)
            sums[i % N] += in[i / N][i % N];
    }
    for (int j = 0; a.bias && j < a.rows.top_k; j++) {
        if (rows[j] < 0)
            continue;
        const auto bias = load<T, N>(a.bias, a.rows.expert[rows[j]] * a.cols + column);
#pragma unroll
        for (int i = 0; i < N; i++)
            sums[i] += a.rows.weight[rows[j]] * bias[i];
    }
    store<T>(a.y, token * a.cols + column, sums);
}

// `lanes` adjacent threads take a slot: a warp if there is a bias, and else one.
template <class T, int N>
__global__ void __launch_bounds__(THREADS) weights_gradient(const mg_combine_args a, int lanes) {
    const int64_t slot = global_thread() / lanes, lane = global_thread() % lanes;
    const int64_t row = slot < mg_slots(&a.rows) ? a.rows.row[slot] : -1;
    float sum = 0;
    for (int64_t part = lane; row >= 0 && part < a.dots_per_row; part += lanes)
        sum += a.dots[row * a.dots_per_row + part];
    for (int64_t column = lane * N; row >= 0 && a.bias && column < a.cols; column += lanes * N) {
        const auto dy = load<T, N>(a.dy, a.rows.token[row] * a.cols + column);
        const auto bias = load<T, N>(a.bias, a.rows.expert[row] * a.cols + column);
#pragma unroll
        for (int i = 0; i < N; i++)
            sum += dy[i] * bias[i];
    }
    sum = warp_reduce(sum, Sum(), lanes);
    if (lane == 0 && slot < mg_slots(&a.rows))
        a.d_weights[slot] = sum;
}

// A block takes WARP packs of one expert's columns, and its slices divide the rows.
template <class T, int N>
__global__ void __launch_bounds__(THREADS) bias_gradient(const mg_grouped_wgrad_args a, unsigned across) {
    const int64_t expert = blockIdx.x / across, column = (int64_t(blockIdx.x % across) * WARP + threadIdx.x) * N;
    const int end = column < a.m ? a.rows.offsets[expert + 1] : 0;
    float sums[N] = {};
#pragma unroll 4
    for (int row = a.rows.offsets[expert] + threadIdx.y; row < end; row += SLICES) {
        const auto x = load<T, N>(a.a, (a.gathers_a ? a.rows.token[row] : row) * a.m + column);
        const float weight = a.gathers_a ? a.rows.weight[row] : 1;
#pragma unroll
        for (int i = 0; i < N; i++)
            sums[i] += weight * x[i];
    }
    reduce_slices<SLICES>(sums);
#pragma unroll
    for (int i = 0; i < N; i++)
        if (threadIdx.y == 0 && column < a.m)
            a.c[expert * a.m + column + i] += sums[i];
}

__global__ void __launch_bounds__(THREADS) clear_spare_rows(const mg_spare_rows_args a) {
    const int64_t words = a.row_bytes / 16, end = a.rows.capacity * words;
    for (int64_t i = a.rows.offsets[a.rows.experts] * words + global_thread(); i < end; i += global_threads())
        static_cast<uint4 *>(a.x)[i] = uint4{};
}

__global__ void __launch_bounds__(THREADS) pad_expert_rows(const __grid_constant__ mg_pad_rows_args a) {
    if (global_thread() < mg_padded_slots(&a.rows))
        mg_locate_padded_row(&a, global_thread());
}

} // namespace

int cuda_sort_by_expert(const mg_expert_sort_args *a) {
    const int slots = int(mg_slots(&a->rows)), threads = threads_for(mg_ceil_div(slots, 8), 1024);
    return launch("sort_by_expert", sort_by_expert, a->rows.experts, threads, 0, *a, slots,
                  int(mg_round_up(mg_ceil_div(slots, threads / WARP), WARP)));
}

int cuda_combine_forward(const mg_combine_args *a) {
    const bool vectorized = a->cols % PACK == 0 && aligned(a->in, a->y, a->bias);
    return with_type_and_width(a->dtype, vectorized, [&](auto type, auto width) {
        return launch("combine", combine<decltype(type), width>, blocks_for(a->rows.tokens * a->cols / width), THREADS,
                      0, *a);
    });
}

int cuda_combine_backward(const mg_combine_args *a) {
    const int lanes = a->bias ? WARP : 1;
    return with_type_and_width(a->dtype, a->cols % PACK == 0 && aligned(a->dy, a->bias), [&](auto type, auto width) {
        return launch("weights_gradient", weights_gradient<decltype(type), width>,
                      blocks_for(mg_slots(&a->rows) * lanes), THREADS, 0, *a, lanes);
    });
}

int cuda_expert_bias_gradient(const mg_grouped_wgrad_args *a) {
    return with_type_and_width(a->dtype, a->m % PACK == 0 && aligned(a->a), [&](auto type, auto width) {
        const unsigned across = mg_ceil_div(a->m, WARP * width);
        return launch("bias_gradient", bias_gradient<decltype(type), width>, a->rows.experts * across,
                      dim3(WARP, SLICES), 0, *a, across);
    });
}

int cuda_clear_spare_rows(const mg_spare_rows_args *a) {
    const int64_t blocks = mg_min(blocks_for(a->rows.capacity * a->row_bytes / 16), 4 * gpu.sm_count);
    return launch("clear_spare_rows", clear_spare_rows, blocks, THREADS, 0, *a);
}

int cuda_pad_expert_rows(const mg_pad_rows_args *a) {
    return launch("pad_expert_rows", pad_expert_rows, blocks_for(mg_padded_slots(&a->rows)), THREADS, 0, *a);
}
