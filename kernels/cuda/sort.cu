// A stable merge sort of each row, with a thread for each element and a launch for each doubling of the sorted runs.
// An element's place in a merged run is its place in its own run, plus its rank in the other, which a binary search
// finds. That is O(n log^2 n) work for a row of n.
#include "elementwise.cuh"

namespace {

struct Entries {
    int64_t *keys, *columns;
};

__global__ void sort_keys(mg_argsort_args a, Entries out) {
    const int64_t i = global_thread();
    if (i >= a.rows * a.cols)
        return;
    const int64_t key =
        mg_is_float(a.dtype) ? mg_argsort_key(read_float(a.dtype, a.in, i)) : mg_load_integer(a.dtype, a.in, i);
    out.keys[i] = a.descending ? ~key : key;
    out.columns[i] = i % a.cols;
}

__global__ void merge_runs(int64_t count, int64_t cols, int64_t run, Entries in, Entries out) {
    const int64_t i = global_thread();
    if (i >= count)
        return;
    const int64_t column = i % cols, row = i - column, key = in.keys[i];
    const int64_t own = column & ~(run - 1), other = own ^ run;
    int64_t lo = other, hi = mg_min(other + run, cols);
    while (lo < hi) {
        const int64_t middle = (lo + hi) / 2, found = in.keys[row + middle];
        if (found < key || (found == key && other < own))
            lo = middle + 1;
        else
            hi = middle;
    }
    const int64_t place = row + mg_min(own, other) + (column - own) + (lo - other);
    out.keys[place] = key;
    out.columns[place] = in.columns[i];
}

} // namespace

int cuda_argsort(const mg_argsort_args *a) {
    const int64_t count = a->rows * a->cols;
    int64_t *scratch = workspace<int64_t>(3 * count);
    if (!scratch)
        return -1;
    int passes = 0;
    while (int64_t(1) << passes < a->cols)
        passes++;
    const Entries buffers[2] = {{scratch, a->order}, {scratch + count, scratch + 2 * count}}; // the last pass fills 0
    int status = launch("sort_keys", sort_keys, blocks_for(count), threads_for(count), 0, *a, buffers[passes % 2]);
    for (int64_t run = 1; status == 0 && passes; run *= 2, passes--)
        status = launch("merge_runs", merge_runs, blocks_for(count), threads_for(count), 0, count, a->cols, run,
                        buffers[passes % 2], buffers[(passes - 1) % 2]);
    return status;
}
