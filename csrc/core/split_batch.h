/* Context parallelism: one rank's share of a batch's tokens, and the plan by which its attention gets the keys. */
#pragma once
#include "batch.h"

/* The int32 lists of one mg_query_part. Its keys are in the order of the whole batch. A rank's own keys go through the
 * all-to-all like any others. */
typedef struct {
    int32_t *sent, *received;               /* [ranks]: the all-to-all's counts of rows */
    int32_t *lo, *hi, *query_lo, *query_hi; /* as in mg_key_ranges */
    int32_t *columns;                       /* [keys], for dropout */
    int32_t *row_of_key, *key_of_row;       /* [keys]: the row in which a key arrives, and the inverse */
    int32_t *token_of_sent;                 /* [sent] */
    int32_t *target, *begin, *order;        /* as in mg_scatter_args: the sent rows of each of this rank's tokens */
} mg_exchange_lists;

/* `ranges` is the split batch's tensor of that name, on either device. */
mg_exchange_lists mg_exchange_lists_of(const mg_key_exchange *exchange, int part, const mg_tensor *ranges);

/* Fills a zeroed batch with the tokens of `whole` whose entry in `owners` is exchange.rank. The caller sets the
 * exchange's group, rank, ranks and part_count. Call mg_clear_batch after a failure too. */
int mg_split_batch(mg_batch *batch, const mg_batch *whole, const int32_t *owners, mg_key_exchange exchange);
/* Fails if the batch is split. `what` names the thing that needs all the tokens. */
int mg_expect_whole_batch(const char *what, const mg_batch *batch);
