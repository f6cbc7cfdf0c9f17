#include "indices.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

int64_t mg_build_sample_index(const int32_t *lengths, int64_t sequences, const int32_t *document_index,
                              int64_t documents, int64_t seq_length, int64_t *starts, int32_t *offsets, int64_t count) {
    int64_t found = 0, ahead = 0; /* tokens from this sequence's start to the next sample's */
    for (int64_t at = 0; at < documents && document_index[at] >= 0 && document_index[at] < sequences; at++) {
        const int64_t length = lengths[document_index[at]];
        for (; ahead < length && found < count; ahead += seq_length, found++) {
            starts[found] = at;
            offsets[found] = (int32_t)ahead;
        }
        ahead -= length;
    }
    return found;
}

/* As in Megatron, each sample comes from the dataset with the largest deficit: its weight times the samples so far,
 * less its count. A deficit is linear in time, so for many datasets a kinetic tournament finds the largest: a tree of
 * matches, in which one is played again only when one of its two datasets was drawn or could have overtaken the other.
 * A draw then costs about log(datasets) comparisons. */
typedef struct {
    double weight, count; /* of the winner */
    double expires;       /* from this draw on the match, or one below it, may have another winner */
    int64_t winner;
} match;

static inline double deficit(double weight, double count, double now) {
    /* Stored, so that no compiler fuses it with the subtraction: that would break ties another way. */
    const volatile double target = weight * (now ? now : 1);
    return target - count;
}

static inline double min_double(double a, double b) { return a < b ? a : b; }

/* Node n has the children 2n and 2n + 1. No draw is later than `end`. */
static inline void play(match *tree, int64_t node, double now, double end) {
    const match *pair = &tree[2 * node];
    const double lead = deficit(pair[1].weight, pair[1].count, now) - deficit(pair[0].weight, pair[0].count, now);
    const int side = (lead > 0) | ((lead == 0) & (pair[1].winner < pair[0].winner));
    match won = pair[side];
    const match lost = pair[!side];
    /* The part of the lead that no rounding in `deficit` can undo. Equal weights round alike, and keep any lead. */
    const double safe_lead = fabs(lead) - ((won.weight + lost.weight) * end + won.count + lost.count) * 0x1p-49;
    const double gain = lost.weight - won.weight;
    double draws = safe_lead / ((gain + fabs(gain)) / 2 + DBL_MIN);
    if (gain == 0)
        draws = INFINITY;
    else if (safe_lead <= 0)
        draws = 0;
    won.expires = min_double(now + draws, min_double(won.expires, lost.expires));
    tree[node] = won;
}

/* NOLINTNEXTLINE(misc-no-recursion): at most 31 deep */
static void play_expired(match *tree, int64_t node, double now, double end) {
    for (int64_t child = 2 * node; child <= 2 * node + 1; child++)
        if (tree[child].expires <= now)
            play_expired(tree, child, now, end);
    play(tree, node, now, end);
}

static int32_t largest_deficit(const double *weights, const int64_t *counts, int64_t datasets, double now) {
    int32_t best = 0;
    double largest = -INFINITY;
    for (int32_t k = 0; k < datasets; k++) {
        const double current = deficit(weights[k], (double)counts[k], now);
        if (current > largest) {
            largest = current;
            best = k;
        }
    }
    return best;
}

enum { MAX_LINEAR_SCAN = 256 }; /* measured: a scan takes 1 ns a dataset, and a draw from 300 by tournament 250 ns */

bool mg_build_blending_indices(const double *weights, int64_t *counts, int64_t datasets, int32_t *dataset_index,
                               int64_t *dataset_sample_index, int64_t count) {
    double first = 0;
    for (int64_t k = 0; k < datasets; k++)
        first += (double)counts[k];
    if (datasets <= MAX_LINEAR_SCAN) {
        for (int64_t i = 0; i < count; i++) {
            dataset_index[i] = largest_deficit(weights, counts, datasets, first + (double)i);
            dataset_sample_index[i] = counts[dataset_index[i]]++;
        }
        return true;
    }
    match *tree = calloc(2 * (size_t)datasets, sizeof(match));
    if (!tree)
        return false;
    for (int64_t k = 0; k < datasets; k++)
        tree[datasets + k] = (match){weights[k], (double)counts[k], INFINITY, k};
    const double end = first + (double)count;
    for (int64_t i = 0; i < count; i++) {
        const double now = first + (double)i;
        if (tree[1].expires <= now)
            play_expired(tree, 1, now, end);
        const int64_t drawn = tree[1].winner;
        dataset_index[i] = (int32_t)drawn;
        dataset_sample_index[i] = counts[drawn]++;
        tree[datasets + drawn].count++;
        for (int64_t node = (datasets + drawn) / 2; node; node /= 2)
            play(tree, node, now, end);
    }
    free(tree);
    return true;
}

static inline void swap(char *items, size_t width, int64_t i, int64_t j) {
    int64_t saved;
    memcpy(&saved, items + i * width, width);
    memmove(items + i * width, items + j * width, width);
    memcpy(items + j * width, &saved, width);
}

int64_t mg_shuffle(const uint32_t *words, int64_t count, void *items, int width, int64_t last) {
    for (int64_t i = 0; i < count && last > 0; i++) {
        const int64_t other = words[i] & (UINT32_MAX >> __builtin_clz((uint32_t)last));
        if (other > last)
            continue;
        if (width == 4)
            swap(items, 4, last--, other);
        else
            swap(items, 8, last--, other);
    }
    return last;
}

void mg_randperm(const uint32_t *words, int64_t *items, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        items[i] = i;
    for (int64_t i = 0; i + 1 < count; i++) {
        const int64_t other = i + words[i] % (count - i), saved = items[i];
        items[i] = items[other];
        items[other] = saved;
    }
}
