#include "indices.h"

#include <math.h>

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

void mg_blend(const double *weights, int64_t *taken, int64_t members, int32_t *member, int64_t *item, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        int32_t best = 0;
        double most_owed = -INFINITY;
        for (int32_t k = 0; k < members; k++) {
            /* Stored, so that no compiler fuses it with the subtraction: that would break ties another way. */
            const volatile double share = weights[k] * (double)(i ? i : 1);
            const double owed = share - (double)taken[k];
            if (owed > most_owed) {
                most_owed = owed;
                best = k;
            }
        }
        member[i] = best;
        item[i] = taken[best]++;
    }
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
