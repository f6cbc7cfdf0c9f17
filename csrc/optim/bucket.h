/* A bucket holds one layer's parameters of one dtype in flat buffers of one layout, with zeros between parameters. Each
 * data rank has an equal shard of that layout, and ZeRO's stage says what it keeps of the shard alone:
 *   1  the fp32 master weights and the moments
 *   2  also the gradients, which are whole only while the backward pass is in this layer
 *   3  also the weights, which are whole only while the layer runs */
#pragma once
#include "csrc/core/autograd.h"
#include "csrc/comm/group.h"

typedef struct {
    mg_tensor *parameter;
    mg_node *leaf; /* its `keeper` is the bucket, until another takes the parameter over */
    int64_t first;
} mg_slot;

typedef struct {
    int64_t first, end;
    const mg_group *group; /* of a span that is summed */
} mg_span;

typedef struct mg_bucket {
    /* The layout, which the maker fills. Slots and shards start at multiples of 8 elements. */
    int stage, n_slots, n_counted, n_summed;
    mg_slot *slots;
    int64_t size, decayed; /* the elements before `decayed` decay */
    mg_span *counted;      /* what this rank of the model's ranks counts in a norm */
    mg_span *summed;       /* gradients to be summed over tensor or pipeline ranks too */
    const mg_group *data;
    int64_t layer;                    /* the backward pass has left a bucket when it comes to another layer's */
    bool is_scattered;                /* used all over the model, so its gradient is not whole until the pass ends */
    struct mg_bucket *before, *after; /* the neighbouring layers, whose weights are fetched ahead */

    mg_span shard, kept;        /* kept is the shard, or at stage 0 everything */
    mg_tensor *weights, *grads; /* whole. From stage 2 `grads` may be NULL, and at 3 `weights` without memory */
    mg_tensor *kept_weights, *kept_grads, *master, *moments[2]; /* in fp32, master is kept_weights */
    uint64_t version;                                           /* of the weights, when the master last had them */

    int users; /* calls that need the whole weights */
    mg_request all_gather, reducing;
    mg_tensor *arriving; /* the part of `reducing` that is to be added to kept_grads */
    bool is_open, is_reduced, is_finished, has_kept_grads;
    struct mg_bucket *next_open;
} mg_bucket;

/* ---- bucket.c ---- */

/* Moves the parameters, which must be leaves, into the bucket. They keep their values, and their gradients unless
 * those are another bucket's. */
int mg_fill_bucket(mg_bucket *bucket, int moments);
/* Also frees the three arrays of the layout. */
void mg_clear_bucket(mg_bucket *bucket);

/* Makes a frozen parameter the leaf again that its bucket knows. Does nothing to any other tensor. */
void mg_unfreeze_in_bucket(mg_tensor *t);

/* What this rank keeps of a span, as a window on a tensor that covers `kept`. It may be empty. */
mg_tensor *mg_kept_part(const mg_bucket *bucket, const mg_tensor *kept, mg_span span);
/* Carries over to the master copy what users have written to the weights. */
int mg_refresh_master(mg_bucket *bucket);
/* A slot's values in a tensor that covers `kept`, from all data ranks; and the reverse, without them. */
mg_tensor *mg_read_slot(const mg_bucket *bucket, const mg_tensor *kept, int slot);
int mg_write_slot(const mg_bucket *bucket, mg_tensor *kept, int slot, mg_tensor *values);

/* Stages 1 to 3: sends the kept weights to every data rank, making room for them if need be. */
int mg_start_gathering(mg_bucket *bucket);
/* Stage 3: makes the weights whole, and starts on those of `next`; lets them go unless a call needs them. */
int mg_fetch_weights(mg_bucket *bucket, mg_bucket *next);
int mg_drop_weights(mg_bucket *bucket);

/* ---- gradients.c: follows the backward pass, and sums each bucket's gradients over the data ranks as it leaves ----
 */

/* Below stage 2, only a backward pass that is said to be the step's last starts the sums. */
extern bool mg_is_last_backward;
bool mg_in_backward(void);
void mg_follow_backward_passes(void);
void mg_stop_following(mg_bucket *bucket);

/* Gradients are not cleared here: the next backward pass overwrites them, and summing clears those that it did not. */
int mg_forget_gradients(mg_bucket *bucket);
/* Call before a user reads or writes a leaf's gradient, or with `clears`, drops it. The bucket may be NULL. */
int mg_prepare_grad_access(mg_bucket *bucket, bool clears);
/* After these two, kept_grads holds the whole sums. Every rank calls them for its buckets in one order. */
int mg_start_summing(mg_bucket *bucket);
int mg_finish_summing(mg_bucket *bucket);
