/* The loops behind the order of training samples. Each gives exactly Megatron's order. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

/* Joins the sequences order[0], order[1], ... into one stream, and finds its tokens 0, stride, 2 * stride, ...:
 * the j-th is token offset[j] of sequence order[place[j]]. Returns how many of the `count` lie inside the stream. */
int64_t mg_build_sample_index(const int32_t *lengths, int64_t sequences, const int32_t *order, int64_t places,
                              int64_t stride, int64_t *place, int32_t *offset, int64_t count);

/* Interleaves members so that every prefix follows the weights: item i is item[i] of member[i].
 * `taken` is each member's count: zeros at the start, or as the last call left it, to go on from there.
 * Returns false if memory runs out. */
bool mg_build_blending_indices(const double *weights, int64_t *taken, int64_t members, int32_t *member, int64_t *item,
                               int64_t count);

/* Goes on with the shuffle of NumPy's RandomState, of items of 4 or 8 bytes, for as long as these random words last.
 * Items 0 to `last`, below 2^32, are still to be shuffled. Returns the new `last`; each item takes a word or more. */
int64_t mg_shuffle(const uint32_t *words, int64_t count, void *items, int width, int64_t last);

/* The permutation of 0 .. count - 1 that PyTorch's randperm makes from these random words, one for each item. */
void mg_randperm(const uint32_t *words, int64_t *items, int64_t count);
