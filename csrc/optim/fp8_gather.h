/* All-gathers of a bucket's weights in FP8, for a bucket that holds only the weights of FP8 layers. */
#pragma once
#include "bucket.h"
#include "csrc/ops/fp8.h"

typedef struct mg_fp8_shard mg_fp8_shard;

/* Casts this rank's shard, by one state for each slot. Below stage 3, this starts the all-gather. At stage 3, the
 * all-gathers are in FP8 until the weights change. All ranks of the replica group must call, as for the next. */
int mg_gather_in_fp8(mg_bucket *bucket, mg_fp8_state *const *states);
/* Undoes that: the weights in memory are exact again, as are later all-gathers. */
int mg_gather_in_16_bits(mg_bucket *bucket);
/* Refuses a weight that only its FP8 GEMMs may read, because it is partly rounded, and differs between the ranks. */
int mg_check_exact_weight(const mg_tensor *weight);

/* ---- For bucket.c ---- */

/* Whether there is a cast of the present weights to gather. */
bool mg_has_fp8_shard(const mg_bucket *bucket);
int mg_start_fp8_gather(mg_bucket *bucket);
/* Call it after each wait for the all-gather. It does nothing unless that was in FP8. */
int mg_finish_fp8_gather(mg_bucket *bucket);
/* Frees the gathered casts, which the layers' states hold. */
void mg_drop_fp8_weights(const mg_bucket *bucket);
void mg_drop_fp8_shard(mg_bucket *bucket);
