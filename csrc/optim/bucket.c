#include "bucket.h"

#include <inttypes.h>
#include <stdlib.h>

#include "fp8_gather.h"

/* ---- Ranges ---- */

static mg_range full_range(const mg_bucket *bucket) { return (mg_range){0, bucket->size}; }

mg_range mg_slot_range(const mg_slot *slot) {
    return (mg_range){slot->offset, slot->offset + mg_numel(slot->parameter)};
}

mg_range mg_shard_range(const mg_bucket *bucket, int rank) {
    const int64_t shard_size = bucket->size / mg_group_size(bucket->replica_group);
    return (mg_range){rank * shard_size, (rank + 1) * shard_size};
}

mg_range mg_range_in(mg_range covered, mg_range range) {
    const int64_t start = mg_min(mg_max(range.start, covered.start), covered.end);
    return (mg_range){start - covered.start, mg_max(mg_min(range.end, covered.end), start) - covered.start};
}

mg_range mg_local_range(const mg_bucket *bucket, mg_range range) { return mg_range_in(bucket->local, range); }

mg_tensor *mg_range_view(const mg_tensor *t, mg_range covered, mg_range range) {
    const mg_range part = mg_range_in(covered, range);
    return mg_flat_view(t, part.start, MG_SHAPE(part.end - part.start));
}

mg_tensor *mg_local_view(const mg_bucket *bucket, const mg_tensor *buffer, mg_range range) {
    return mg_range_view(buffer, bucket->local, range);
}

/* ---- Construction ---- */

static bool is_valid(const mg_bucket *bucket, mg_range range) {
    return range.start >= 0 && range.start % MG_STATE_BLOCK == 0 && range.start <= range.end &&
           range.end <= bucket->size;
}

static bool has_own_gradient(const mg_node *leaf) { return !leaf->bucket && leaf->grad[0] && !leaf->stale; }

static int check_parameter(const mg_bucket *bucket, const mg_tensor *parameter) {
    if (bucket->trainable && !mg_leaf_of(parameter))
        return mg_refuse(MG_EVALUE, "optimizer: a parameter must be a leaf that requires a gradient");
    if (bucket->trainable && bucket->zero_stage >= 2 && has_own_gradient(parameter->node))
        return mg_refuse(MG_ESTATE,
                         "optimizer: ZeRO-%d cannot take over a gradient from before it was made; call "
                         "the model's zero_grad first",
                         bucket->zero_stage);
    return mg_expect("optimizer", "a parameter", parameter, parameter->shape, bucket->slots[0].parameter);
}

static int check_layout(const mg_bucket *bucket) {
    bool valid = bucket->n_slots > 0 && bucket->zero_stage >= 0 && bucket->zero_stage <= 3 &&
                 bucket->size % ((int64_t)MG_STATE_BLOCK * mg_group_size(bucket->replica_group)) == 0 &&
                 (bucket->replica_group || !bucket->zero_stage) &&
                 (bucket->trainable ||
                  !(bucket->n_segments || bucket->n_norm_ranges || bucket->n_extra_reductions || bucket->n_states));
    valid &= (bucket->grad_dtype == MG_F32 || bucket->grad_dtype == MG_BF16) && bucket->rule < MG_APPLY_UPDATE &&
             bucket->master.format <= MG_STATE_REMAINDER;
    for (int i = 0; i < bucket->n_states; i++)
        valid &= bucket->states[i].format < MG_STATE_REMAINDER;
    for (int i = 0; i < bucket->n_segments; i++)
        valid &= is_valid(bucket, bucket->segments[i].range) && bucket->segments[i].range.end % MG_STATE_BLOCK == 0;
    for (int i = 0; i < bucket->n_norm_ranges; i++)
        valid &= is_valid(bucket, bucket->norm_ranges[i]);
    for (int i = 0; i < bucket->n_slots; i++) {
        if (check_parameter(bucket, bucket->slots[i].parameter) < 0)
            return -1;
        const mg_slot *slot = &bucket->slots[i];
        valid &= is_valid(bucket, mg_slot_range(slot)) && (!slot->positions || slot->inner > 0) &&
                 (bucket->master.format != MG_STATE_REMAINDER || slot->parameter->dtype == MG_BF16);
    }
    return valid ? 0
                 : mg_refuse(MG_EVALUE, "optimizer: a bucket of %" PRId64 " elements has an invalid layout",
                             bucket->size);
}

static mg_tensor *zeros(const mg_bucket *bucket, mg_dtype dtype, mg_range range) {
    return mg_full(mg_device_of(bucket->slots[0].parameter), dtype, MG_SHAPE(range.end - range.start), 0);
}

static int allocate_weights(mg_bucket *bucket) {
    const mg_dtype dtype = bucket->slots[0].parameter->dtype;
    mg_hold(&bucket->weights, zeros(bucket, dtype, full_range(bucket)));
    for (const mg_slot *slot = bucket->slots; slot < bucket->slots + bucket->n_slots; slot++)
        if (mg_copy_into(mg_flat_view(bucket->weights, slot->offset, slot->parameter->shape), slot->parameter) < 0)
            return -1;
    mg_tensor *local = mg_range_view(bucket->weights, full_range(bucket), bucket->local);
    mg_hold(&bucket->local_weights, bucket->zero_stage == 3 ? mg_copy_as(local, dtype) : local);
    return bucket->local_weights ? 0 : -1;
}

static int allocate_grads_and_states(mg_bucket *bucket) {
    if (mg_allocate_states(bucket) < 0)
        return -1;
    if (bucket->zero_stage < 2) {
        mg_hold(&bucket->grads, zeros(bucket, bucket->grad_dtype, full_range(bucket)));
        mg_hold(&bucket->local_grads, mg_range_view(bucket->grads, full_range(bucket), bucket->local));
    } else {
        mg_hold(&bucket->local_grads, zeros(bucket, bucket->grad_dtype, bucket->local));
    }
    return bucket->local_grads ? 0 : -1;
}

static int move_gradient(mg_bucket *bucket, mg_slot *slot) {
    mg_node *leaf = slot->parameter->node;
    mg_tensor *grad = mg_flat_view(bucket->grads, slot->offset, slot->parameter->shape);
    if ((bucket->grads && !grad) || mg_release_alias(&leaf->grad_alias) < 0 ||
        (has_own_gradient(leaf) && mg_copy_into(grad, leaf->grad[0]) < 0))
        return -1;
    slot->leaf = leaf;
    leaf->stale = !has_own_gradient(leaf);
    leaf->refs++;
    leaf->bucket = bucket;
    mg_hold(&leaf->grad[0], grad);
    return 0;
}

int mg_init_bucket(mg_bucket *bucket) {
    if (check_layout(bucket) < 0)
        return -1;
    bucket->shard = mg_shard_range(bucket, mg_group_rank(bucket->replica_group));
    bucket->local = bucket->zero_stage ? bucket->shard : full_range(bucket);
    if (allocate_weights(bucket) < 0 || (bucket->trainable && allocate_grads_and_states(bucket) < 0))
        return -1;
    for (mg_slot *slot = bucket->slots; slot < bucket->slots + bucket->n_slots; slot++) {
        const mg_tensor *weight = mg_flat_view(bucket->weights, slot->offset, slot->parameter->shape);
        if (!weight || (bucket->trainable && move_gradient(bucket, slot) < 0))
            return -1;
        mg_set_storage(slot->parameter, weight);
    }
    if (bucket->replica_group || bucket->n_extra_reductions)
        mg_register_backward_hooks();
    bucket->weights->storage->bucket = bucket;
    return mg_reshard_weights(bucket);
}

void mg_destroy_bucket(mg_bucket *bucket) {
    mg_untrack_bucket(bucket);
    mg_drop_fp8_shard(bucket);
    if (bucket->weights)
        bucket->weights->storage->bucket = NULL;
    for (const mg_slot *slot = bucket->slots; slot < bucket->slots + bucket->n_slots; slot++) {
        if (slot->leaf && slot->leaf->bucket == bucket)
            slot->leaf->bucket = NULL;
        mg_release_node(slot->leaf);
        mg_release(slot->parameter);
        mg_release(slot->positions);
    }
    mg_tensor *buffers[] = {bucket->weights,     bucket->grads,         bucket->local_weights,
                            bucket->local_grads, bucket->master.values, bucket->master.scales};
    for (size_t i = 0; i < sizeof buffers / sizeof(mg_tensor *); i++)
        mg_release(buffers[i]);
    for (int i = 0; i < bucket->n_states; i++) {
        mg_release(bucket->states[i].values);
        mg_release(bucket->states[i].scales);
    }
    if (bucket->previous)
        bucket->previous->next = NULL;
    if (bucket->next)
        bucket->next->previous = NULL;
    if (bucket->previous_in_layer)
        bucket->previous_in_layer->next_in_layer = bucket->next_in_layer;
    if (bucket->next_in_layer)
        bucket->next_in_layer->previous_in_layer = bucket->previous_in_layer;
    free(bucket->slots);
    free(bucket->segments);
    free(bucket->norm_ranges);
    free(bucket->extra_reductions);
    free(bucket->states);
    *bucket = (mg_bucket){0};
}

/* ---- Parameters ---- */

const mg_slot *mg_find_slot(const mg_bucket *bucket, const mg_tensor *parameter) {
    for (int i = 0; i < bucket->n_slots; i++)
        if (bucket->slots[i].parameter == parameter)
            return &bucket->slots[i];
    return NULL;
}

void mg_unfreeze_in_bucket(mg_tensor *t) {
    const mg_slot *slot = t->storage->bucket && !t->node ? mg_find_slot(t->storage->bucket, t) : NULL;
    if (slot && slot->leaf)
        mg_attach(t, slot->leaf, 0);
}

/* ---- Collectives ---- */

int mg_start_bucket_collective(mg_bucket *bucket, mg_request *request, mg_collective kind, mg_tensor *out,
                               mg_tensor *in) {
    mg_group *group = bucket->replica_group;
    group->bucket_order = (group->bucket_order ^ (uint32_t)(bucket->index_in_group + 1)) * 16777619U; /* as FNV-1a */
    return mg_comm_start(request, group, kind, out, in, 0);
}

int mg_start_all_gather(mg_bucket *bucket) {
    if (mg_alloc_storage(bucket->weights) < 0)
        return -1;
    if (mg_has_fp8_shard(bucket))
        return mg_start_fp8_gather(bucket);
    return mg_start_bucket_collective(bucket, &bucket->all_gather, MG_ALL_GATHER, bucket->weights,
                                      bucket->local_weights);
}

int mg_wait_for_weights(mg_bucket *bucket) {
    return mg_comm_wait(&bucket->all_gather) < 0 ? -1 : mg_finish_fp8_gather(bucket);
}

static int start_if_sharded(mg_bucket *bucket) {
    return bucket && bucket->zero_stage == 3 && !mg_has_memory(bucket->weights) ? mg_start_all_gather(bucket) : 0;
}

int mg_gather_weights(mg_bucket *bucket, mg_bucket *prefetch) {
    return start_if_sharded(bucket) < 0 || start_if_sharded(prefetch) < 0 ? -1 : mg_wait_for_weights(bucket);
}

int mg_reshard_weights(mg_bucket *bucket) {
    if (bucket->zero_stage < 3 || bucket->acquired)
        return 0;
    if (mg_wait_for_weights(bucket) < 0 || mg_sync_master_weights(bucket) < 0)
        return -1;
    mg_drop_fp8_weights(bucket);
    for (int i = 0; i < bucket->n_slots; i++)
        bucket->slots[i].is_rounded = false;
    mg_free_storage(bucket->weights);
    return 0;
}
