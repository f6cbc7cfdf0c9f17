#include "indices.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

int64_t mg_find_windows(const int32_t *lengths, int64_t sequences, const int32_t *order, int64_t places, int64_t stride,
                        int64_t *place, int32_t *offset, int64_t count) {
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
 * line in time, so the members play a kinetic tournament, in which a match is played again only when one of its two
 * was drawn or could have overtaken the other. A draw then costs about log(members) matches instead of `members`. */
typedef struct {
    int64_t expires; /* the first draw at which this match, or one below it, may end otherwise */
    int32_t winner;
} match;

typedef struct {
    const double *weights;
    const int64_t *taken;
    match *tree; /* node n has the children 2n and 2n + 1; member k is node members + k */
    int64_t now, end;
} tournament;

static double owed(const tournament *t, int32_t k) {
    /* Stored, so that no compiler fuses it with the subtraction: that would break ties another way. */
    const volatile double share = t->weights[k] * (double)(t->now ? t->now : 1);
    return share - (double)t->taken[k];
}

/* For how many further draws a lead is sure to hold, however `owed` rounds. */
static int64_t safe_draws(const tournament *t, int32_t winner, int32_t loser, double lead) {
    const double ahead = t->weights[winner], behind = t->weights[loser], horizon = (double)t->end;
    if (ahead == behind) /* their shares round alike */
        return t->end;
    const double error = ((ahead + behind) * horizon + (double)(t->taken[winner] + t->taken[loser])) * 0x1p-49;
    if (lead <= error)
        return 0;
    if (ahead > behind)
        return t->end;
    const double draws = (lead - error) / (behind - ahead);
    return draws < horizon ? (int64_t)draws : t->end;
}

static void play(const tournament *t, int64_t node) {
    const match a = t->tree[2 * node], b = t->tree[2 * node + 1];
    const double lead = owed(t, a.winner) - owed(t, b.winner);
    const bool a_wins = lead > 0 || (lead == 0 && a.winner < b.winner);
    const int32_t winner = a_wins ? a.winner : b.winner, loser = a_wins ? b.winner : a.winner;
    const int64_t own = t->now + 1 + safe_draws(t, winner, loser, fabs(lead));
    const int64_t below = a.expires < b.expires ? a.expires : b.expires;
    t->tree[node] = (match){own < below ? own : below, winner};
}

static void play_expired(const tournament *t, int64_t node) { /* NOLINT(misc-no-recursion): at most 31 deep */
    if (t->tree[node].expires > t->now)
        return;
    play_expired(t, 2 * node);
    play_expired(t, 2 * node + 1);
    play(t, node);
}

bool mg_blend(const double *weights, int64_t *taken, int64_t members, int32_t *member, int64_t *item, int64_t count) {
    tournament t = {.weights = weights, .taken = taken, .tree = calloc(2 * (size_t)members, sizeof(match))};
    if (!t.tree)
        return false;
    for (int32_t k = 0; k < members; k++) {
        t.tree[members + k] = (match){INT64_MAX, k};
        t.now += taken[k];
    }
    t.end = t.now + count;
    for (int64_t i = 0; i < count; i++, t.now++) {
        play_expired(&t, 1);
        member[i] = t.tree[1].winner;
        item[i] = taken[member[i]]++;
        for (int64_t node = (members + member[i]) / 2; node; node /= 2)
            t.tree[node].expires = 0;
    }
    free(t.tree);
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

void mg_random_order(const uint32_t *words, int64_t *items, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        items[i] = i;
    for (int64_t i = 0; i + 1 < count; i++) {
        const int64_t other = i + words[i] % (count - i), held = items[i];
        items[i] = items[other];
        items[other] = held;
    }
}
