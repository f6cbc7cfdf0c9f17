/* The one description of a micro-batch, which travels beside its [tokens, hidden] activations. */
#pragma once
#include "random.h"

/* What a batch is built from: host arrays over the padded [samples, columns], each of which may be NULL. */
typedef struct {
    int64_t samples, columns;
    const int32_t *lo, *hi;   /* the columns [lo, hi) that a column sees; by default causal */
    const bool *keep;         /* false for padding, which becomes no token at all */
    const int64_t *positions; /* [samples, axes, columns]; by default the column */
    int axes;                 /* 1 or 2 */
    int64_t window;           /* column i sees at most columns i - window to i; negative for no limit */
} mg_batch_inputs;

/* Tensors are int32 and on the batch's device unless it says otherwise. */
typedef struct {
    int64_t samples, columns, tokens, position_end; /* every position is below position_end */
    int axes;
    uint64_t key;                          /* of seed and step */
    mg_tensor *coords;                     /* int64 [tokens]: global sample << 32 | column */
    mg_tensor *shard_coords;               /* the same for this rank's slice of the tokens, if they are split */
    mg_tensor *positions, *host_positions; /* [axes, tokens] */
    mg_tensor *start, *host_start;         /* [tokens]: the first token of each token's sequence */
    mg_tensor *ranges, *host_ranges;       /* [4, tokens], in the order of mg_key_ranges */
    /* On the host, and NULL without padding: each token's cell in the padded batch, and each cell's token or -1. */
    mg_tensor *unpad_index, *pad_index;
    /* In decoding, [2, tokens]: a run of cache slots for each token, the last of which is its own. */
    mg_tensor *cache_ranges, *host_cache_ranges;
    bool attends_to_cache; /* the tokens see those runs, rather than each other */
} mg_batch;

/* Fills a zeroed batch, taking its samples' numbers from mg_random. Clear it after a failure too. */
int mg_init_batch(mg_batch *batch, const mg_batch_inputs *plan, mg_device *device);
void mg_clear_batch(mg_batch *batch);

mg_key_ranges mg_key_ranges_of(const mg_tensor *ranges);
/* The dropout mask of one site of the model. `site` is the same on every rank that holds that site. */
mg_dropout_state mg_batch_dropout(const mg_batch *batch, float p, uint64_t site);
/* x is floating-point [tokens, cols] on the batch's device. */
int mg_expect_tokens(const char *op, const mg_tensor *x, const mg_batch *batch, int64_t cols);
