/* Data parallelism behind the backward pass. A bucket opens when a node reads its weights or feeds its leaves, and
 * closes when the pass comes to another layer. Closing starts the sum over the data ranks; a bucket may open again. */
#include "bucket.h"

bool mg_is_last_backward;
static bool in_backward;
static mg_bucket *open_buckets;
static mg_bucket *in_flight; /* from stage 2: the one bucket whose whole gradient is still being summed */

bool mg_in_backward(void) { return in_backward; }

/* Makes sure that every leaf's part of the whole buffer holds its gradient, or zeros. */
static int settle(mg_bucket *bucket) {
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

/* Before the buffer changes, whoever holds one of its gradients gets a copy. */
static int end_aliases(mg_bucket *bucket) {
    for (int i = 0; i < bucket->n_slots; i++)
        if (bucket->slots[i].leaf->bucket == bucket && mg_release_alias(&bucket->slots[i].leaf->grad_alias) < 0)
            return -1;
    return 0;
}

static mg_tensor *own_shard(const mg_bucket *bucket) {
    return mg_flat_view(bucket->grads, bucket->shard.first, MG_SHAPE(bucket->shard.end - bucket->shard.first));
}

static int land(void) {
    mg_bucket *bucket = in_flight;
    in_flight = NULL;
    if (!bucket)
        return 0;
    mg_tensor *sum = mg_scoped(bucket->arriving);
    bucket->arriving = NULL;
    if (mg_comm_wait(&bucket->reducing) < 0 ||
        (bucket->has_kept_grads ? mg_add_into : mg_copy_into)(bucket->kept_grads, sum) < 0)
        return -1;
    bucket->has_kept_grads = true;
    return 0;
}

/* Points the leaves into `grads`, or with NULL, at nothing. */
static int point_leaves(mg_bucket *bucket, mg_tensor *grads) {
    mg_hold(&bucket->grads, grads);
    for (int i = 0; i < bucket->n_slots; i++) {
        const mg_slot slot = bucket->slots[i];
        mg_tensor *window = mg_flat_view(grads, slot.first, slot.parameter->shape);
        if (grads && !window)
            return -1;
        if (slot.leaf->bucket == bucket)
            mg_hold(&slot.leaf->grad[0], window);
    }
    return 0;
}

static void mark_stale(mg_bucket *bucket) {
    for (int i = 0; i < bucket->n_slots; i++)
        bucket->slots[i].leaf->stale |= bucket->slots[i].leaf->bucket == bucket;
}

static int start_sum(mg_bucket *bucket) {
    if (settle(bucket) < 0 || end_aliases(bucket) < 0)
        return -1;
    bucket->is_reduced = true;
    if (!bucket->stage)
        return mg_comm_start(&bucket->reducing, bucket->data, MG_ALL_REDUCE_SUM, bucket->grads, bucket->grads, 0);
    mg_tensor *shard = own_shard(bucket);
    if (land() < 0 || mg_comm_start(&bucket->reducing, bucket->data, MG_REDUCE_SCATTER, shard, bucket->grads, 0) < 0)
        return -1;
    if (bucket->stage == 1)
        return 0;
    bucket->arriving = mg_retain(shard);
    in_flight = bucket;
    return point_leaves(bucket, NULL);
}

/* More gradient comes after the sum began. Each rank keeps its shard of that sum and zeros, so summing again is right.
 */
static int undo_sum(mg_bucket *bucket) {
    bucket->is_reduced = false;
    if (mg_comm_wait(&bucket->reducing) < 0 || end_aliases(bucket) < 0 ||
        mg_fill(mg_flat_view(bucket->grads, 0, MG_SHAPE(bucket->shard.first)), 0) < 0)
        return -1;
    return mg_fill(mg_flat_view(bucket->grads, bucket->shard.end, MG_SHAPE(bucket->size - bucket->shard.end)), 0);
}

/* A new whole buffer, with zeros only between the parameters: their own parts are stale, and get overwritten. */
static int renew_gradients(mg_bucket *bucket) {
    mg_tensor *grads = mg_empty(mg_device_of(bucket->weights), MG_F32, bucket->weights->shape);
    if (!grads || point_leaves(bucket, grads) < 0)
        return -1;
    for (int i = -1; i < bucket->n_slots; i++) {
        const int64_t gap = i < 0 ? 0 : bucket->slots[i].first + mg_numel(bucket->slots[i].parameter);
        int64_t end = bucket->size;
        for (int next = 0; next < bucket->n_slots; next++)
            if (bucket->slots[next].first >= gap && mg_numel(bucket->slots[next].parameter))
                end = mg_min(end, bucket->slots[next].first);
        if (mg_fill(mg_flat_view(grads, gap, MG_SHAPE(end - gap)), 0) < 0)
            return -1;
    }
    mark_stale(bucket);
    return 0;
}

static int open_bucket(mg_bucket *bucket) {
    if (bucket->is_finished && bucket->n_summed)
        return mg_refuse(MG_ESTATE, "backward: the gradients are already summed; call the optimizer's zero_grad");
    bucket->is_finished = false;
    if (!bucket->data || bucket->is_open)
        return 0;
    if (bucket->stage >= 2) {
        if (renew_gradients(bucket) < 0 || mg_fetch_weights(bucket, bucket->before) < 0)
            return -1;
    } else if (bucket->is_reduced && undo_sum(bucket) < 0) {
        return -1;
    }
    if (!bucket->is_scattered) {
        bucket->is_open = true;
        bucket->next_open = open_buckets;
        open_buckets = bucket;
    }
    return 0;
}

static void unlist(mg_bucket *bucket) {
    for (mg_bucket **link = &open_buckets; *link; link = &(*link)->next_open) {
        if (*link == bucket) {
            *link = bucket->next_open;
            break;
        }
    }
    bucket->is_open = false;
}

/* The bucket behind the node's i-th edge or saved tensor, if any. */
static mg_bucket *bucket_of(const mg_node *node, int i) {
    if (i < node->n_in)
        return node->in[i].node ? node->in[i].node->bucket : NULL;
    return node->saved[i - node->n_in] ? node->saved[i - node->n_in]->storage->bucket : NULL;
}

static bool reaches_layer(const mg_node *node, int64_t layer) {
    for (int i = 0; node && i < node->n_in + MG_MAX_SAVED; i++)
        if (bucket_of(node, i) && bucket_of(node, i)->layer == layer)
            return true;
    return false;
}

static int close_those_left_by(const mg_node *node) {
    for (mg_bucket *bucket = open_buckets, *next; bucket; bucket = next) {
        next = bucket->next_open;
        if (reaches_layer(node, bucket->layer))
            continue;
        unlist(bucket);
        if (mg_drop_weights(bucket) < 0 || ((bucket->stage >= 2 || mg_is_last_backward) && start_sum(bucket) < 0))
            return -1;
    }
    return 0;
}

static int before_node(const mg_node *node) {
    in_backward = true;
    for (int i = 0; i < node->n_in + MG_MAX_SAVED; i++) {
        mg_bucket *bucket = bucket_of(node, i);
        if (!bucket || bucket->is_open)
            continue;
        const mg_scope scope = mg_open_scope();
        int status = bucket->is_scattered ? 0 : close_those_left_by(node);
        mg_close_scope(scope); /* what was let go is free before the next bucket takes its memory */
        status = status < 0 ? -1 : open_bucket(bucket);
        mg_close_scope(scope);
        if (status < 0)
            return -1;
    }
    return 0;
}

static int after_backward(int status) {
    in_backward = false;
    return status < 0 || close_those_left_by(NULL) < 0 ? -1 : land();
}

void mg_follow_backward_passes(void) { mg_hooks = (mg_backward_hooks){before_node, after_backward}; }

void mg_stop_following(mg_bucket *bucket) {
    unlist(bucket);
    in_flight = in_flight == bucket ? NULL : in_flight;
    mg_hold(&bucket->arriving, NULL);
}

int mg_forget_gradients(mg_bucket *bucket) {
    mg_stop_following(bucket);
    bucket->is_reduced = bucket->is_finished = bucket->has_kept_grads = false;
    mark_stale(bucket);
    return mg_comm_wait(&bucket->reducing) < 0 || (bucket->stage >= 2 && point_leaves(bucket, NULL) < 0) ? -1 : 0;
}

int mg_prepare_grad_access(mg_bucket *bucket, bool clears) {
    if (bucket && (bucket->stage >= 2 || (bucket->stage && bucket->is_reduced && !clears)))
        return mg_refuse(MG_ESTATE,
                         "under ZeRO-%d a rank has only a shard of this gradient: use the optimizer's "
                         "read(parameter, \"grad\") and zero_grad()",
                         bucket->stage);
    return bucket ? mg_comm_wait(&bucket->reducing) : 0;
}

int mg_start_summing(mg_bucket *bucket) {
    if (bucket->stage >= 2)
        return 0;
    return !bucket->data || bucket->is_reduced ? settle(bucket) : start_sum(bucket);
}

int mg_finish_summing(mg_bucket *bucket) {
    if (mg_comm_wait(&bucket->reducing) < 0 ||
        (bucket->stage >= 2 && !bucket->has_kept_grads && mg_fill(bucket->kept_grads, 0) < 0))
        return -1;
    if (!bucket->is_finished && bucket->n_summed && end_aliases(bucket) < 0)
        return -1;
    for (int i = 0; !bucket->is_finished && i < bucket->n_summed; i++)
        if (!mg_all_reduce(bucket->summed[i].group, mg_kept_part(bucket, bucket->kept_grads, bucket->summed[i])))
            return -1;
    bucket->is_finished = bucket->has_kept_grads = true;
    return 0;
}
