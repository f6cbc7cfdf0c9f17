/* Overlaps data parallelism's collectives with the backward pass.
 *
 * A hook runs before each autograd node. A bucket opens when a node reads its weights or adds to its gradients: ZeRO-3
 * all-gathers the weights, and ZeRO-2 allocates the gradients. The bucket closes when the pass reaches another layer,
 * which frees those weights and starts the all-reduce or reduce-scatter. A closed bucket may open again. */
#include "bucket.h"

bool mg_is_last_micro_batch;
static bool in_backward;
static mg_bucket *open_buckets;
static mg_bucket *in_flight; /* from stage 2: the one bucket whose reduce-scatter is still running */

/* ---- Gradient buffers ---- */

/* Zeroes the gradients of the parameters that got none. */
static int materialize_grads(mg_bucket *bucket) {
    for (int i = 0; i < bucket->n_slots; i++) {
        mg_tensor *parameter = bucket->slots[i].parameter;
        if (parameter->node != bucket->slots[i].leaf || parameter->node->bucket != bucket)
            return mg_refuse(MG_ESTATE,
                             "optimizer: a parameter of shape %s was frozen, or given to another optimizer, "
                             "after this one was made; make a new one",
                             mg_shape_str(parameter->shape).text);
        if (!mg_leaf_grad(parameter))
            return -1;
    }
    return 0;
}

/* Call before the buffer changes, so that a user who holds one of its gradients keeps the old values. */
static int release_grad_aliases(mg_bucket *bucket) {
    for (int i = 0; i < bucket->n_slots; i++)
        if (bucket->slots[i].leaf->bucket == bucket && mg_release_alias(&bucket->slots[i].leaf->grad_alias) < 0)
            return -1;
    return 0;
}

/* Makes each parameter's gradient a view of `grads`. NULL frees the buffer. */
static int set_grad_buffer(mg_bucket *bucket, mg_tensor *grads) {
    mg_hold(&bucket->grads, grads);
    for (int i = 0; i < bucket->n_slots; i++) {
        const mg_slot slot = bucket->slots[i];
        mg_tensor *view = mg_flat_view(grads, slot.offset, slot.parameter->shape);
        if (grads && !view)
            return -1;
        if (slot.leaf->bucket == bucket)
            mg_hold(&slot.leaf->grad[0], view);
    }
    return 0;
}

static void mark_stale(mg_bucket *bucket) {
    for (int i = 0; i < bucket->n_slots; i++)
        bucket->slots[i].leaf->stale |= bucket->slots[i].leaf->bucket == bucket;
}

/* Only the padding is zeroed. The parameters' gradients are marked stale, so the backward pass overwrites them. */
static int allocate_grad_buffer(mg_bucket *bucket) {
    mg_tensor *grads = mg_empty(mg_device_of(bucket->weights), bucket->grad_dtype, bucket->weights->shape);
    if (!grads || set_grad_buffer(bucket, grads) < 0)
        return -1;
    for (int i = -1; i < bucket->n_slots; i++) {
        const int64_t start = i < 0 ? 0 : bucket->slots[i].offset + mg_numel(bucket->slots[i].parameter);
        int64_t end = bucket->size;
        for (int next = 0; next < bucket->n_slots; next++)
            if (bucket->slots[next].offset >= start && mg_numel(bucket->slots[next].parameter))
                end = mg_min(end, bucket->slots[next].offset);
        if (mg_fill(mg_flat_view(grads, start, MG_SHAPE(end - start)), 0) < 0)
            return -1;
    }
    mark_stale(bucket);
    return 0;
}

/* ---- Reduction over the replica group ---- */

static int finish_reduce_scatter(void) {
    mg_bucket *bucket = in_flight;
    in_flight = NULL;
    if (!bucket)
        return 0;
    mg_tensor *sum = mg_scoped(bucket->reduced_shard);
    bucket->reduced_shard = NULL;
    if (mg_comm_wait(&bucket->grad_reduce) < 0 ||
        (bucket->has_local_grads ? mg_add_into : mg_copy_into)(bucket->local_grads, sum) < 0)
        return -1;
    bucket->has_local_grads = true;
    return 0;
}

/* An all-reduce at stage 0, else a reduce-scatter. Both work in place. */
static int start_reduction(mg_bucket *bucket) {
    if (materialize_grads(bucket) < 0 || release_grad_aliases(bucket) < 0)
        return -1;
    bucket->reduce_started = true;
    mg_tensor *grads = bucket->grads;
    if (!bucket->zero_stage)
        return mg_start_bucket_collective(bucket, &bucket->grad_reduce, MG_ALL_REDUCE_SUM, grads, grads);
    mg_tensor *shard = mg_flat_view(grads, bucket->shard.start, MG_SHAPE(bucket->shard.end - bucket->shard.start));
    if (finish_reduce_scatter() < 0 ||
        mg_start_bucket_collective(bucket, &bucket->grad_reduce, MG_REDUCE_SCATTER, shard, grads) < 0)
        return -1;
    if (bucket->zero_stage == 1)
        return 0;
    bucket->reduced_shard = mg_retain(shard);
    in_flight = bucket;
    return set_grad_buffer(bucket, NULL);
}

/* For gradients that arrive after the reduction has started. Each rank keeps its shard of the sum and zeroes the rest,
 * so that a second reduction counts the first one's result once. */
static int undo_reduction(mg_bucket *bucket) {
    bucket->reduce_started = false;
    if (mg_comm_wait(&bucket->grad_reduce) < 0 || release_grad_aliases(bucket) < 0 ||
        mg_fill(mg_flat_view(bucket->grads, 0, MG_SHAPE(bucket->shard.start)), 0) < 0)
        return -1;
    return mg_fill(mg_flat_view(bucket->grads, bucket->shard.end, MG_SHAPE(bucket->size - bucket->shard.end)), 0);
}

int mg_start_grad_sync(mg_bucket *bucket) {
    if (!bucket->trainable || bucket->zero_stage >= 2)
        return 0;
    return !bucket->replica_group || bucket->reduce_started ? materialize_grads(bucket) : start_reduction(bucket);
}

int mg_finish_grad_sync(mg_bucket *bucket) {
    if (!bucket->trainable)
        return 0;
    if (mg_comm_wait(&bucket->grad_reduce) < 0 ||
        (bucket->zero_stage >= 2 && !bucket->has_local_grads && mg_fill(bucket->local_grads, 0) < 0))
        return -1;
    if (!bucket->grads_synced && bucket->n_extra_reductions && release_grad_aliases(bucket) < 0)
        return -1;
    for (int i = 0; !bucket->grads_synced && i < bucket->n_extra_reductions; i++) {
        const mg_extra_reduction extra = bucket->extra_reductions[i];
        if (!mg_all_reduce(extra.group, mg_local_view(bucket, bucket->local_grads, extra.range)))
            return -1;
    }
    bucket->grads_synced = bucket->has_local_grads = true;
    return 0;
}

/* ---- The backward hooks ---- */

static void add_to_open_list(mg_bucket *bucket) {
    if (bucket->is_open)
        return;
    bucket->is_open = true;
    bucket->next_open = open_buckets;
    open_buckets = bucket;
}

static void remove_from_open_list(mg_bucket *bucket) {
    for (mg_bucket **link = &open_buckets; *link; link = &(*link)->next_open) {
        if (*link == bucket) {
            *link = bucket->next_open;
            break;
        }
    }
    bucket->is_open = false;
}

static int open_bucket(mg_bucket *bucket) {
    if (bucket->grads_synced && bucket->n_extra_reductions)
        return mg_refuse(MG_ESTATE, "backward: the gradients are already reduced; call the optimizer's zero_grad");
    bucket->grads_synced = false;
    if (!bucket->replica_group)
        return 0;
    if (bucket->zero_stage >= 2) {
        if ((bucket->trainable && allocate_grad_buffer(bucket) < 0) || mg_gather_weights(bucket, bucket->previous) < 0)
            return -1;
    } else if (bucket->reduce_started && undo_reduction(bucket) < 0) {
        return -1;
    }
    if (!bucket->spans_layers)
        add_to_open_list(bucket);
    return 0;
}

static int close_bucket(mg_bucket *bucket) {
    remove_from_open_list(bucket);
    if (mg_reshard_weights(bucket) < 0)
        return -1;
    return bucket->trainable && (bucket->zero_stage >= 2 || mg_is_last_micro_batch) ? start_reduction(bucket) : 0;
}

/* The bucket of the node's i-th input or, past the inputs, of a saved tensor. NULL if there is none. */
static mg_bucket *bucket_of(const mg_node *node, int i) {
    if (i < node->n_in)
        return node->in[i].node ? node->in[i].node->bucket : NULL;
    return node->saved[i - node->n_in] ? node->saved[i - node->n_in]->storage->bucket : NULL;
}

static bool uses_layer(const mg_node *node, int64_t layer) {
    for (int i = 0; node && i < node->n_in + MG_MAX_SAVED; i++)
        if (bucket_of(node, i) && bucket_of(node, i)->layer == layer)
            return true;
    return false;
}

/* Closes the buckets of all layers that the node does not use. NULL closes every bucket. */
static int close_other_layers(const mg_node *node) {
    for (mg_bucket *bucket = open_buckets, *next; bucket; bucket = next) {
        next = bucket->next_open;
        if (!uses_layer(node, bucket->layer) && close_bucket(bucket) < 0)
            return -1;
    }
    return 0;
}

/* Frozen buckets also open while a node runs, when it is not safe to close others. This keeps only the newest layer's.
 */
static int close_older_frozen_layers(const mg_node *node) {
    const int64_t newest = open_buckets ? open_buckets->layer : 0;
    int status = 0;
    const mg_scope scope = mg_open_scope();
    for (mg_bucket *bucket = open_buckets, *next; bucket && status == 0; bucket = next) {
        next = bucket->next_open;
        if (!bucket->trainable && bucket->layer != newest && !uses_layer(node, bucket->layer))
            status = close_bucket(bucket);
    }
    mg_close_scope(scope);
    return status;
}

static mg_bucket *first_in_layer(mg_bucket *bucket) {
    while (bucket->previous_in_layer)
        bucket = bucket->previous_in_layer;
    return bucket;
}

static bool is_layer_open(mg_bucket *bucket) {
    for (bucket = first_in_layer(bucket); bucket; bucket = bucket->next_in_layer)
        if (!bucket->is_open)
            return false;
    return true;
}

/* A layer's buckets open together and in one order, because ranks may use different ones: one may skip an expert that
 * got no tokens. All ranks still start the same collectives. */
static int open_layer(mg_bucket *bucket) {
    for (bucket = first_in_layer(bucket); bucket; bucket = bucket->next_in_layer)
        if (!bucket->is_open && open_bucket(bucket) < 0)
            return -1;
    return 0;
}

static int before_node(const mg_node *node) {
    in_backward = true;
    if (close_older_frozen_layers(node) < 0)
        return -1;
    for (int i = 0; i < node->n_in + MG_MAX_SAVED; i++) {
        mg_bucket *bucket = bucket_of(node, i);
        if (!bucket || is_layer_open(bucket))
            continue;
        const mg_scope scope = mg_open_scope();
        int status = bucket->spans_layers ? 0 : close_other_layers(node);
        mg_close_scope(scope); /* frees the closed buckets' memory before this one allocates */
        status = status < 0 ? -1 : open_layer(bucket);
        mg_close_scope(scope);
        if (status < 0)
            return -1;
    }
    return 0;
}

static int after_backward(int status) {
    in_backward = false;
    return status < 0 || close_other_layers(NULL) < 0 ? -1 : finish_reduce_scatter();
}

void mg_register_backward_hooks(void) { mg_hooks = (mg_backward_hooks){before_node, after_backward}; }

void mg_untrack_bucket(mg_bucket *bucket) {
    remove_from_open_list(bucket);
    in_flight = in_flight == bucket ? NULL : in_flight;
    mg_hold(&bucket->reduced_shard, NULL);
}

/* ---- Access from modules and from user code ---- */

int mg_acquire_weights(mg_bucket *bucket, bool prefetch) {
    if (mg_gather_weights(bucket, prefetch && !in_backward ? bucket->next : NULL) < 0)
        return -1;
    bucket->acquired++;
    return 0;
}

/* A recomputed layer keeps its weights, because the backward pass needs them next. No node may turn out to use frozen
 * ones, so their bucket is opened here, which makes sure that it closes. */
int mg_release_weights(mg_bucket *bucket) {
    bucket->acquired -= bucket->acquired > 0;
    if (in_backward && !bucket->trainable)
        add_to_open_list(bucket);
    return in_backward ? 0 : mg_reshard_weights(bucket);
}

/* A user's Function has no edge to a frozen weight, so the hook cannot know that its backward method reads one. */
int mg_prepare_weight_access(mg_bucket *bucket) {
    if (!bucket || bucket->zero_stage < 3)
        return 0;
    if (in_backward && !bucket->trainable && !bucket->is_open)
        return open_bucket(bucket);
    return mg_wait_for_weights(bucket); /* a prefetch may still be running */
}

int mg_prepare_grad_access(mg_bucket *bucket, bool clears) {
    if (bucket && (bucket->zero_stage >= 2 || (bucket->zero_stage && bucket->reduce_started && !clears)))
        return mg_refuse(MG_ESTATE,
                         "under ZeRO-%d a rank has only a shard of this gradient: use the optimizer's "
                         "read(parameter, \"grad\") and zero_grad()",
                         bucket->zero_stage);
    return bucket ? mg_comm_wait(&bucket->grad_reduce) : 0;
}

int mg_zero_grads(mg_bucket *bucket) {
    mg_untrack_bucket(bucket);
    if (!bucket->trainable)
        return 0;
    bucket->reduce_started = bucket->grads_synced = bucket->has_local_grads = false;
    mark_stale(bucket);
    if (mg_comm_wait(&bucket->grad_reduce) < 0)
        return -1;
    return bucket->zero_stage >= 2 ? set_grad_buffer(bucket, NULL) : 0;
}
