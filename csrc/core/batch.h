/* The layout of a micro-batch: masks, positions and padding. Layers get it beside their [tokens, hidden]
 * activations. */
#pragma once
#include "random.h"

/* The limits on a batch's tokens, padding included, and on its position ids. */
enum { MG_MAX_BATCH_TOKENS = 1 << 30, MG_MAX_POSITIONS = 1 << 24 };

/* A batch is built from these host arrays over the padded [samples, columns], where a column is an index in the
 * sequence. Each array may be NULL. */
typedef struct {
    int64_t samples, columns;
    const int32_t *lo, *hi;   /* a column attends to the columns [lo, hi); by default a causal mask */
    const bool *keep;         /* false for padding, which is left out of the tokens */
    const int64_t *positions; /* [samples, axes, columns]; by default the column */
    int axes;                 /* 1, or 2 for GLM's 2-D positions */
    int64_t window;           /* sliding window: column i sees at most i - window to i; negative for none */
} mg_batch_inputs;

/* Under context parallelism, attention takes a rank's queries in one or two parts of consecutive tokens. An all-to-all
 * brings each part the keys and values that it sees. */
enum { MG_MAX_QUERY_PARTS = 2 };
typedef struct {
    int64_t first, queries, keys;
    int64_t sent;   /* the rows that this rank sends, for the same part of every rank */
    int64_t offset; /* of its mg_exchange_lists in the batch's ranges */
} mg_query_part;

typedef struct {
    const struct mg_group *group; /* NULL if the batch is whole */
    int rank, ranks, part_count;
    int64_t tokens; /* of this rank */
    mg_query_part parts[MG_MAX_QUERY_PARTS];
} mg_key_exchange;

/* The tensors are int32 and on the batch's device, unless their comment says otherwise. */
typedef struct {
    int64_t samples, columns, tokens, position_end; /* every position is below position_end */
    int axes;
    uint64_t key;                          /* the random key of the seed and the step */
    uint64_t first_sample;                 /* the global number of sample 0 */
    mg_tensor *coords;                     /* int64 [tokens], for dropout: global sample << 32 | column */
    mg_tensor *shard_coords;               /* the same for this rank's tokens under sequence parallelism */
    mg_tensor *positions, *host_positions; /* [axes, tokens] */
    mg_tensor *start, *host_start;         /* [tokens]: the first token of each token's sequence */
    mg_tensor *ranges, *host_ranges;       /* [4, tokens], in the order of mg_key_ranges */
    /* On the host, and NULL without padding: each token's index in the flattened padded batch, and the inverse, with -1
     * for padding. */
    mg_tensor *unpad_index, *pad_index;
    /* In generation, [2, tokens]: each token's range of KV cache slots, the last of which is its own. */
    mg_tensor *cache_ranges, *host_cache_ranges;
    bool attends_to_cache; /* the tokens attend to those ranges, rather than to each other */
    /* A split batch has one context-parallel rank's tokens, and takes the others' for padding. It has no `start`, and
     * its `ranges` hold the lists of split_batch.h. */
    mg_key_exchange exchange;
} mg_batch;

/* The entry of `coords` for an index in the flattened padded batch. */
static inline int64_t mg_coords_of(const mg_batch *batch, int64_t index) {
    const uint64_t sample = batch->first_sample + (uint64_t)(index / batch->columns);
    return (int64_t)(sample << 32 | (uint64_t)(index % batch->columns));
}

/* Fills a zeroed batch, taking its samples' numbers from mg_random. Call mg_clear_batch after a failure too. */
int mg_init_batch(mg_batch *batch, const mg_batch_inputs *inputs, mg_device *device);
void mg_clear_batch(mg_batch *batch);
/* Fills a zeroed batch with the same tokens as `source`, and a random key that depends on `number` too. */
void mg_fork_batch(mg_batch *batch, const mg_batch *source, uint64_t number);
/* The same with the same key, for a layer with a sliding window. It leaves the cache ranges as they are. */
int mg_window_batch(mg_batch *batch, const mg_batch *source, int64_t window);

mg_key_ranges mg_key_ranges_of(const mg_tensor *ranges);
/* The state of one dropout in the model. `site` identifies that dropout, and is the same on every rank that has it. */
mg_dropout_state mg_batch_dropout(const mg_batch *batch, float p, uint64_t site);
/* Checks that x is a floating-point [tokens, cols] on the batch's device. */
int mg_expect_tokens(const char *op, const mg_tensor *x, const mg_batch *batch, int64_t cols);
