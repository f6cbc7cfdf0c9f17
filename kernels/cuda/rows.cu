// Gather and scatter-add of rows, as in an embedding. Each row of the table has one writer, so there are no atomics.
#include "elementwise.cuh"

namespace {

constexpr int GATHERED = 4;

template <class Word> __global__ void gather_rows(mg_gather_args a, int64_t words_per_row) {
    const int64_t count = a.rows * words_per_row;
    Word words[GATHERED] = {};
#pragma unroll
    for (int k = 0; k < GATHERED; k++) {
        const int64_t i = item(k, GATHERED), row = i < count ? a.index[i / words_per_row] : -1;
        if (row >= 0)
            words[k] = static_cast<const Word *>(a.table)[row * words_per_row + i % words_per_row];
    }
#pragma unroll
    for (int k = 0; k < GATHERED; k++)
        if (item(k, GATHERED) < count)
            static_cast<Word *>(a.out)[item(k, GATHERED)] = words[k];
}

template <class T, int N> __global__ void scatter_add_rows(mg_scatter_args a) {
    constexpr int UNROLL = 8; // a frequent token's segment is one long chain of loads, so many go out at once
    const int64_t segment = global_thread() / (a.cols / N), column = global_thread() % (a.cols / N) * N;
    if (segment >= a.segments)
        return;
    const int64_t at = a.target[segment] * a.cols + column;
    const Pack<float, N> before = load<float, N>(a.table, at);
    float sums[N] = {};
    for (int j = a.begin[segment], end = a.begin[segment + 1]; j < end; j += UNROLL) {
        Pack<T, N> rows[UNROLL] = {};
#pragma unroll
        for (int k = 0; k < UNROLL; k++)
            if (k < end - j)
                rows[k] = load<T, N>(a.in, a.order[j + k] * a.cols + column);
#pragma unroll
        for (int i = 0; i < UNROLL * N; i++)
            sums[i % N] += rows[i / N][i % N];
    }
#pragma unroll
    for (int i = 0; i < N; i++)
        sums[i] = before[i] + a.scale * sums[i];
    store<float>(a.table, at, sums);
}

} // namespace

int cuda_gather_rows(const mg_gather_args *a) {
    const bool vectorized = a->row_bytes % 16 == 0 && aligned(a->table, a->out);
    const int64_t words = vectorized ? a->row_bytes / 16 : a->row_bytes;
    return launch("gather_rows", vectorized ? gather_rows<uint4> : gather_rows<uint8_t>,
                  blocks_for(a->rows * words, GATHERED), THREADS, 0, *a, words);
}

int cuda_scatter_add_rows(const mg_scatter_args *a) {
    return with_type_and_width(a->dtype, a->cols % PACK == 0 && aligned(a->in, a->table), [&](auto type, auto width) {
        return launch("scatter_add_rows", scatter_add_rows<decltype(type), width>,
                      blocks_for(a->segments * a->cols / width), THREADS, 0, *a);
    });
}
