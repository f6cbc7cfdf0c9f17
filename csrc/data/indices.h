/* The loops that build a GPT dataset's indices. Each gives exactly Megatron's order. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

/* Builds the sample index. The sequences document_index[0], document_index[1], ... are concatenated, and sample j
 * starts at token j * seq_length of that, which is token offsets[j] of sequence document_index[starts[j]].
 * Returns how many of the `count` starts lie inside the data. */
int64_t mg_build_sample_index(const int32_t *lengths, int64_t sequences, const int32_t *document_index,
                              int64_t documents, int64_t seq_length, int64_t *starts, int32_t *offsets, int64_t count);

/* Interleaves datasets so that every prefix of the blend follows the weights: sample i is sample
 * dataset_sample_index[i] of dataset dataset_index[i]. `counts` is the number of samples taken from each dataset:
 * zeros at the start, or as the last call left it, to continue from there. Returns false if memory runs out. */
bool mg_build_blending_indices(const double *weights, int64_t *counts, int64_t datasets, int32_t *dataset_index,
                               int64_t *dataset_sample_index, int64_t count);

/* Continues RandomState.shuffle of NumPy, on items of 4 or 8 bytes, until these random words are used up.
 * Items 0 to `last`, below 2^32, are still to be shuffled. Returns the new `last`; each item takes a word or more. */
int64_t mg_shuffle(const uint32_t *words, int64_t count, void *items, int width, int64_t last);

/* The permutation of 0 .. count - 1 that PyTorch's randperm makes from these random words, one for each item. */
void mg_randperm(const uint32_t *words, int64_t *items, int64_t count);
