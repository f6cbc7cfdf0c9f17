#include "bucket.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "csrc/ops/tensor_ops.h"

/* ---- Ranges ---- */

static mg_range full_range(const mg_bucket *bucket) { return (mg_range){0, bucket->size}; }

static mg_range slot_range(const mg_slot *slot) {
    return (mg_range){slot->offset, slot->offset + mg_numel(slot->parameter)};
}

static mg_range shard_range(const mg_bucket *bucket, int rank) {
    const int64_t shard_size = bucket->size / mg_group_size(bucket->replica_group);
    return (mg_range){rank * shard_size, (rank + 1) * shard_size};
}

/* The part of `range` that lies in t, which covers the range `covered`. */
static mg_tensor *view_of(const mg_tensor *t, mg_range covered, mg_range range) {
    const int64_t start = mg_min(mg_max(range.start, covered.start), covered.end);
    const int64_t end = mg_max(mg_min(range.end, covered.end), start);
    return mg_flat_view(t, start - covered.start, MG_SHAPE(end - start));
}

mg_tensor *mg_local_view(const mg_bucket *bucket, const mg_tensor *buffer, mg_range range) {
    return view_of(buffer, bucket->local, range);
}

/* ---- Construction ---- */

static bool is_valid(const mg_bucket *bucket, mg_range range) {
    return range.start >= 0 && range.start % 8 == 0 && range.start <= range.end && range.end <= bucket->size;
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
                 bucket->size % (8L * mg_group_size(bucket->replica_group)) == 0 &&
                 (bucket->replica_group || !bucket->zero_stage) &&
                 (bucket->trainable ||
                  !(bucket->n_segments || bucket->n_norm_ranges || bucket->n_extra_reductions || bucket->n_states));
    for (int i = 0; i < bucket->n_segments; i++)
        valid &= is_valid(bucket, bucket->segments[i].range) && bucket->segments[i].range.end % 8 == 0;
    for (int i = 0; i < bucket->n_norm_ranges; i++)
        valid &= is_valid(bucket, bucket->norm_ranges[i]);
    for (int i = 0; i < bucket->n_slots; i++) {
        if (check_parameter(bucket, bucket->slots[i].parameter) < 0)
            return -1;
        valid &= is_valid(bucket, slot_range(&bucket->slots[i]));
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
    mg_tensor *local = view_of(bucket->weights, full_range(bucket), bucket->local);
    mg_hold(&bucket->local_weights, bucket->zero_stage == 3 ? mg_copy_as(local, dtype) : local);
    return bucket->local_weights ? 0 : -1;
}

static int allocate_grads_and_states(mg_bucket *bucket) {
    mg_hold(&bucket->master, mg_as_dtype(bucket->local_weights, MG_F32));
    if (bucket->zero_stage < 2) {
        mg_hold(&bucket->grads, zeros(bucket, MG_F32, full_range(bucket)));
        mg_hold(&bucket->local_grads, view_of(bucket->grads, full_range(bucket), bucket->local));
    } else {
        mg_hold(&bucket->local_grads, zeros(bucket, MG_F32, bucket->local));
    }
    for (int i = 0; i < bucket->n_states; i++)
        if (!(bucket->states[i].values = mg_retain(zeros(bucket, MG_F32, bucket->local))))
            return -1;
    return bucket->master && bucket->local_grads ? 0 : -1;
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
    bucket->shard = shard_range(bucket, mg_group_rank(bucket->replica_group));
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
    if (bucket->weights)
        bucket->weights->storage->bucket = NULL;
    for (const mg_slot *slot = bucket->slots; slot < bucket->slots + bucket->n_slots; slot++) {
        if (slot->leaf && slot->leaf->bucket == bucket)
            slot->leaf->bucket = NULL;
        mg_release_node(slot->leaf);
        mg_release(slot->parameter);
    }
    mg_tensor *buffers[] = {bucket->weights, bucket->grads, bucket->local_weights, bucket->local_grads, bucket->master};
    for (size_t i = 0; i < sizeof buffers / sizeof(mg_tensor *); i++)
        mg_release(buffers[i]);
    for (int i = 0; i < bucket->n_states; i++)
        mg_release(bucket->states[i].values);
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

/* ---- One parameter's values ---- */

static const mg_slot *find_slot(const mg_bucket *bucket, const mg_tensor *parameter) {
    for (int i = 0; i < bucket->n_slots; i++)
        if (bucket->slots[i].parameter == parameter)
            return &bucket->slots[i];
    return NULL;
}

void mg_unfreeze_in_bucket(mg_tensor *t) {
    const mg_slot *slot = t->storage->bucket && !t->node ? find_slot(t->storage->bucket, t) : NULL;
    if (slot && slot->leaf)
        mg_attach(t, slot->leaf, 0);
}

mg_tensor *mg_local_buffer(const mg_bucket *bucket, const char *name) {
    for (int i = 0; i < bucket->n_states; i++)
        if (!strcmp(name, bucket->states[i].name))
            return bucket->states[i].values;
    return !strcmp(name, "master")   ? bucket->master
           : !strcmp(name, "grad")   ? bucket->local_grads
           : !strcmp(name, "weight") ? bucket->local_weights
                                     : NULL;
}

/* A master value that still rounds to its 16-bit weight was not written to, and keeps its extra precision. */
int mg_sync_master_weights(mg_bucket *bucket) {
    if (bucket->version == bucket->weights->storage->version)
        return 0;
    mg_tensor *local = bucket->local_weights, *master = bucket->master;
    if (bucket->zero_stage == 3 && mg_copy_into(local, view_of(bucket->weights, full_range(bucket), bucket->local)) < 0)
        return -1;
    if (master && master != local) {
        mg_tensor *unchanged = MG_MAP(MG_EQ, MG_T(mg_copy_as(master, local->dtype)), MG_T(local));
        if (mg_copy_into(master, MG_MAP(MG_WHERE, MG_T(unchanged), MG_T(master), MG_T(local))) < 0)
            return -1;
    }
    bucket->version = bucket->weights->storage->version;
    return 0;
}

/* Finds the parameter's range, and brings the buffers up to date. */
static int prepare_access(mg_bucket *bucket, const mg_tensor *parameter, const char *name, mg_range *range) {
    const mg_slot *slot = find_slot(bucket, parameter);
    if (!slot)
        return mg_refuse(MG_ESTATE, "optimizer: the parameter was converted after the optimizer was made");
    if (!mg_local_buffer(bucket, name))
        return mg_refuse(MG_EVALUE, "optimizer: the parameter has no state named '%s'", name);
    *range = slot_range(slot);
    return mg_sync_master_weights(bucket);
}

mg_tensor *mg_read_buffer(mg_bucket *bucket, const mg_tensor *parameter, const char *name) {
    mg_range range = {0};
    if (prepare_access(bucket, parameter, name, &range) < 0)
        return NULL;
    const mg_tensor *buffer = mg_local_buffer(bucket, name);
    mg_tensor *out = mg_empty(mg_device_of(buffer), buffer->dtype, parameter->shape);
    if (mg_copy_into(view_of(out, range, bucket->local), mg_local_view(bucket, buffer, range)) < 0)
        return NULL;
    for (int rank = 0; bucket->zero_stage && rank < mg_group_size(bucket->replica_group); rank++) {
        mg_tensor *shard = view_of(out, range, shard_range(bucket, rank));
        if (!mg_comm_run(bucket->replica_group, MG_BROADCAST, shard, shard, rank))
            return NULL;
    }
    return out;
}

static int write_local(const mg_bucket *bucket, mg_tensor *buffer, mg_range range, const mg_tensor *values) {
    return mg_copy_into(mg_local_view(bucket, buffer, range), view_of(values, range, bucket->local));
}

int mg_write_buffer(mg_bucket *bucket, mg_tensor *parameter, const char *name, mg_tensor *values) {
    mg_range range = {0};
    if (!values || prepare_access(bucket, parameter, name, &range) < 0 || mg_comm_wait(&bucket->all_gather) < 0 ||
        mg_expect("optimizer", "the state", values, parameter->shape, values) < 0)
        return -1;
    mg_tensor *buffer = mg_local_buffer(bucket, name);
    if (buffer != bucket->master && buffer != bucket->local_weights)
        return write_local(bucket, buffer, range, values);
    if (bucket->master && write_local(bucket, bucket->master, range, values) < 0)
        return -1;
    bucket->version = ++bucket->weights->storage->version;
    if (bucket->zero_stage == 3 && write_local(bucket, bucket->local_weights, range, values) < 0)
        return -1;
    return mg_has_memory(bucket->weights) ? mg_copy_into(parameter, values) : 0;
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
    return mg_start_bucket_collective(bucket, &bucket->all_gather, MG_ALL_GATHER, bucket->weights,
                                      bucket->local_weights);
}

static int start_if_sharded(mg_bucket *bucket) {
    return bucket && bucket->zero_stage == 3 && !mg_has_memory(bucket->weights) ? mg_start_all_gather(bucket) : 0;
}

int mg_gather_weights(mg_bucket *bucket, mg_bucket *prefetch) {
    return start_if_sharded(bucket) < 0 || start_if_sharded(prefetch) < 0 ? -1 : mg_comm_wait(&bucket->all_gather);
}

int mg_reshard_weights(mg_bucket *bucket) {
    if (bucket->zero_stage < 3 || bucket->acquired)
        return 0;
    if (mg_comm_wait(&bucket->all_gather) < 0 || mg_sync_master_weights(bucket) < 0)
        return -1;
    mg_free_storage(bucket->weights);
    return 0;
}
