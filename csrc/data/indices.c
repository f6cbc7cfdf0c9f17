#include "indices.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

int64_t mg_build_sample_index(const int32_t *lengths, int64_t sequences, const int32_t *order, int64_t places,
                              int64_t stride, int64_t *place, int32_t *offset, int64_t count) {
    int64_t found = 0, ahead = 0; /* tokens from this sequence's start to the next window's */
    for (int64_t at = 0; at < places && order[at] >= 0 && order[at] < sequences; at++) {
        const int64_t length = lengths[order[at]];
        for (; ahead < length && found < count; ahead += stride, found++) {
            place[found] = at;
            offset[found] = (int32_t)ahead;
        }
        ahead -= length;
    }
    return found;
}

/* Each draw goes to the member that is owed most: its weight times the draws so far, less what it has had. That is a
 * line in time, so many members play a kinetic tournament, in which a match is played again only when one of its two
 * was drawn or could have overtaken the other. A draw then costs about log(members) matches instead of `members`. */
typedef struct {
    double weight, taken; /* of the winner */
    double expires;       /* from this draw on the match, or one below it, may end otherwise */
    int64_t winner;
} match;

static inline double owed(double weight, double taken, double now) {
    /* Stored, so that no compiler fuses it with the subtraction: that would break ties another way. */
    const volatile double share = weight * (now ? now : 1);
    return share - taken;
}

static inline double lesser(double a, double b) { return a < b ? a : b; }

/* Node n has the children 2n and 2n + 1. No draw is later than `end`. */
static inline void play(match *tree, int64_t node, double now, double end) {
    const match *pair = &tree[2 * node];
    const double lead = owed(pair[1].weight, pair[1].taken, now) - owed(pair[0].weight, pair[0].taken, now);
    const int side = (lead > 0) | ((lead == 0) & (pair[1].winner < pair[0].winner));
    match won = pair[side];
    const match lost = pair[!side];
    /* The part of the lead that no rounding in `owed` can undo. Equal weights round alike, and keep any lead. */
    const double sure = fabs(lead) - ((won.weight + lost.weight) * end + won.taken + lost.taken) * 0x1p-49;
    const double gain = lost.weight - won.weight;
    double draws = sure / ((gain + fabs(gain)) / 2 + DBL_MIN);
    if (gain == 0)
        draws = INFINITY;
    else if (sure <= 0)
        draws = 0;
    won.expires = lesser(now + draws, lesser(won.expires, lost.expires));
    tree[node] = won;
}

/* NOLINTNEXTLINE(misc-no-recursion): at most 31 deep */
static void play_expired(match *tree, int64_t node, double now, double end) {
    for (int64_t child = 2 * node; child <= 2 * node + 1; child++)
        if (tree[child].expires <= now)
            play_expired(tree, child, now, end);
    play(tree, node, now, end);
}

static int32_t most_owed(const double *weights, const int64_t *taken, int64_t members, double now) {
    int32_t best = 0;
    double most = -INFINITY;
    for (int32_t k = 0; k < members; k++) {
        const double own = owed(weights[k], (double)taken[k], now);
        if (own > most) {
            most = own;
            best = k;
        }
    }
    return best;
}

enum { MOST_SCANNED = 256 }; /* measured: a scan takes 1 ns a member, and a draw from 300 by tournament 250 ns */

bool mg_build_blending_indices(const double *weights, int64_t *taken, int64_t members, int32_t *member, int64_t *item,
                               int64_t count) {
    double first = 0;
    for (int64_t k = 0; k < members; k++)
        first += (double)taken[k];
    if (members <= MOST_SCANNED) {
        for (int64_t i = 0; i < count; i++) {
            member[i] = most_owed(weights, taken, members, first + (double)i);
            item[i] = taken[member[i]]++;
        }
        return true;
    }
    match *tree = calloc(2 * (size_t)members, sizeof(match));
    if (!tree)
        return false;
    for (int64_t k = 0; k < members; k++)
        tree[members + k] = (match){weights[k], (double)taken[k], INFINITY, k};
    const double end = first + (double)count;
    for (int64_t i = 0; i < count; i++) {
        const double now = first + (double)i;
        if (tree[1].expires <= now)
            play_expired(tree, 1, now, end);
        const int64_t drawn = tree[1].winner;
        member[i] = (int32_t)drawn;
        item[i] = taken[drawn]++;
        tree[members + drawn].taken++;
        for (int64_t node = (members + drawn) / 2; node; node /= 2)
            play(tree, node, now, end);
    }
    free(tree);
    return true;
}

static inline void swap(char *items, size_t width, int64_t i, int64_t j) {
    int64_t held;
    memcpy(&held, items + i * width, width);
    memmove(items + i * width, items + j * width, width);
    memcpy(items + j * width, &held, width);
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
        const int64_t other = i + words[i] % (count - i), held = items[i];
        items[i] = items[other];
        items[other] = held;
    }
}
