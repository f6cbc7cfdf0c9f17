/* A bucket holds those parameters of one layer that have the same dtype and replica group, in flat buffers of weights,
 * gradients and optimizer state. All buffers have one layout, with zeros as padding between parameters. Each rank
 * of the replica group has an equal shard of the layout, and the ZeRO stage says of what it stores only that shard:
 *   1  the master weights and the optimizer state
 *   2  also the gradients, which have their full size only while the backward pass is in this layer
 *   3  also the weights, which are all-gathered only while the layer runs
 * A bucket of frozen parameters holds weights alone. */
#pragma once
#include "csrc/comm/group.h"
#include "csrc/core/autograd.h"

/* The elements [start, end) of a bucket. */
typedef struct {
    int64_t start, end;
} mg_range;

typedef struct {
    mg_tensor *parameter;
    mg_node *leaf; /* NULL if frozen. Its `bucket` is this one, until another optimizer takes the parameter over */
    int64_t offset;
    mg_tensor *positions;       /* as in mg_shard_coords. Only stochastic rounding needs them */
    int64_t whole_width, inner; /* likewise */
    bool is_rounded;            /* the other ranks' shards of it came by an all-gather in FP8 */
} mg_slot;

/* Adjacent parameters that one launch of the optimizer's kernel updates. */
typedef struct {
    mg_range range;
    int param_group, decays;
} mg_segment;

/* Gradients that are all-reduced over another group too: under sequence parallelism, or for tied embeddings. */
typedef struct {
    mg_range range;
    const mg_group *group;
} mg_extra_reduction;

typedef struct {
    const char *name; /* owned by whoever made the bucket */
    mg_state_format format;
    mg_tensor *values, *scales; /* `values` has some dtype of the format's size */
} mg_optimizer_state;

typedef struct mg_bucket {
    /* The layout, which the caller of mg_init_bucket fills in. Slots and shards start at multiples of MG_STATE_BLOCK.
     */
    int64_t size;
    mg_update_rule rule;
    mg_dtype grad_dtype;
    int zero_stage, n_slots, n_segments, n_norm_ranges, n_extra_reductions, n_states;
    mg_slot *slots;
    mg_segment *segments;
    mg_range *norm_ranges; /* what this replica group adds to a norm; other ranks count the rest */
    mg_extra_reduction *extra_reductions;
    mg_optimizer_state master, *states; /* they cover `local`. An fp32 model's local weights are its master weights */
    mg_group *replica_group;
    int64_t layer;                     /* the layer's index, which all its buckets share */
    bool spans_layers;                 /* used outside one layer, so its gradient is complete only when backward ends */
    bool trainable;                    /* if false, it has no gradients, master weights or states */
    bool gathers_fp8;                  /* see fp8_gather.h */
    struct mg_bucket *previous, *next; /* the buckets that ZeRO-3 prefetches in the backward and the forward pass */

    /* The optimizer sets these. */
    int index_in_group; /* among its buckets of this replica group, so the same on all ranks of that group */
    struct mg_bucket *previous_in_layer, *next_in_layer; /* the buckets that the backward pass opens together */

    mg_range shard, local;      /* `local` is the shard, or at stage 0 the full range */
    mg_tensor *weights, *grads; /* full size. From stage 2 `grads` may be NULL, and at 3 `weights` may have no memory */
    mg_tensor *local_weights, *local_grads;
    uint64_t version; /* of `weights`, when the master weights last matched them */

    int acquired; /* how many running calls need the gathered weights */
    mg_request all_gather, grad_reduce;
    struct mg_fp8_shard *fp8_shard;
    mg_tensor *reduced_shard; /* the output of `grad_reduce`, which has yet to be added to local_grads */
    bool is_open, reduce_started, grads_synced, has_local_grads;
    struct mg_bucket *next_open;
} mg_bucket;

/* ---- bucket.c ---- */

/* Allocates the buffers and moves the parameters into them. Parameters keep their values, and their gradients unless
 * those are in another bucket. */
int mg_init_bucket(mg_bucket *bucket);
/* Also frees the arrays of the layout. */
void mg_destroy_bucket(mg_bucket *bucket);

/* Gives a parameter that was frozen for a while its bucket's leaf back. Does nothing to any other tensor. */
void mg_unfreeze_in_bucket(mg_tensor *t);

const mg_slot *mg_find_slot(const mg_bucket *bucket, const mg_tensor *parameter);
mg_range mg_slot_range(const mg_slot *slot);
mg_range mg_shard_range(const mg_bucket *bucket, int rank);
/* The part of `range` that lies in `covered` or in the local buffers, counted from their start. It may be empty. */
mg_range mg_range_in(mg_range covered, mg_range range);
mg_range mg_local_range(const mg_bucket *bucket, mg_range range);
/* A view of the part of `range` that lies in a local buffer, or in a tensor that covers the range `covered`. */
mg_tensor *mg_local_view(const mg_bucket *bucket, const mg_tensor *buffer, mg_range range);
mg_tensor *mg_range_view(const mg_tensor *t, mg_range covered, mg_range range);

/* Starts a collective in the replica group, and records it in the group's `bucket_order`. */
int mg_start_bucket_collective(mg_bucket *bucket, mg_request *request, mg_collective kind, mg_tensor *out,
                               mg_tensor *in);
/* Stages 1 to 3: starts the all-gather of the weights, and allocates their memory if it was freed. */
int mg_start_all_gather(mg_bucket *bucket);
/* Completes it, if it is running. */
int mg_wait_for_weights(mg_bucket *bucket);
/* Stage 3: all-gathers the weights unless they are in memory, and starts on those of `prefetch`, which may be NULL. */
int mg_gather_weights(mg_bucket *bucket, mg_bucket *prefetch);
/* Stage 3: frees the gathered weights, unless a running call has acquired them. */
int mg_reshard_weights(mg_bucket *bucket);

/* ---- state.c ---- */

/* The master weights start as the local weights, and the states as zeros. */
int mg_allocate_states(mg_bucket *bucket);
/* The optimizer state of that name, which may be "master". NULL if missing. */
const mg_optimizer_state *mg_find_state(const mg_bucket *bucket, const char *name);
/* A state for a kernel, from its element number `first` on. */
mg_state_array mg_state_at(const mg_optimizer_state *state, int64_t first);
/* The local part of `range`, which starts at a block, in fp32. It is a view if the state is fp32. */
mg_tensor *mg_load_state(const mg_bucket *bucket, const mg_optimizer_state *state, mg_range range);
/* Copies what users have written to the weights into the local weights and the master weights. */
int mg_sync_master_weights(mg_bucket *bucket);
/* A copy of one parameter's "weight", or in fp32 of its "grad" or a state. All ranks of the replica group must call. */
mg_tensor *mg_read_buffer(mg_bucket *bucket, const mg_tensor *parameter, const char *name);
/* The reverse, without communication. Writing "master" or "weight" sets both. */
int mg_write_buffer(mg_bucket *bucket, mg_tensor *parameter, const char *name, mg_tensor *values);
/* The same for just the flat piece of the parameter that lies in the local buffers. Neither communicates, so the other
 * ranks see new master weights only after mg_all_gather_updated_weights. */
mg_tensor *mg_read_piece(mg_bucket *bucket, const mg_tensor *parameter, const char *name);
int mg_write_piece(mg_bucket *bucket, mg_tensor *parameter, const char *name, mg_tensor *values);

/* ---- grad_sync.c ---- */

/* Below stage 2, gradients accumulate locally, and only the last micro-batch's backward pass starts their reduction. */
extern bool mg_is_last_micro_batch;
void mg_register_backward_hooks(void);
/* Makes the hooks forget the bucket, and any reduction of it that is under way. */
void mg_untrack_bucket(mg_bucket *bucket);

/* A layer's call lies between these two, which keep its weights gathered. Calls may nest. */
int mg_acquire_weights(mg_bucket *bucket, bool prefetch);
int mg_release_weights(mg_bucket *bucket);
/* Call before user code reads a weight, or accesses a gradient (`clears`: sets it to None). The bucket may be NULL. */
int mg_prepare_weight_access(mg_bucket *bucket);
int mg_prepare_grad_access(mg_bucket *bucket, bool clears);

/* Only marks the gradients stale: the next backward pass overwrites them, and the reduction zeroes any that it missed.
 */
int mg_zero_grads(mg_bucket *bucket);
/* After these two, local_grads holds the fully reduced gradients. All ranks call them for their buckets in one order.
 */
int mg_start_grad_sync(mg_bucket *bucket);
int mg_finish_grad_sync(mg_bucket *bucket);
