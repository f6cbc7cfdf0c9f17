#include "bucket.h"

#include <inttypes.h>
#include <stdlib.h>

#include "csrc/ops/tensor_ops.h"

static mg_span overlap(mg_span a, mg_span b) {
    const int64_t first = mg_min(mg_max(a.first, b.first), b.end);
    return (mg_span){first, mg_max(mg_min(a.end, b.end), first)};
}

/* The part of `span` that lies in t, which covers `covered`. */
static mg_tensor *part_of(const mg_tensor *t, mg_span covered, mg_span span) {
    span = overlap(span, covered);
    return mg_flat_view(t, span.first - covered.first, MG_SHAPE(span.end - span.first));
}

mg_tensor *mg_kept_part(const mg_bucket *bucket, const mg_tensor *kept, mg_span span) {
    return part_of(kept, bucket->kept, span);
}

static mg_span span_of(const mg_slot *slot) { return (mg_span){slot->first, slot->first + mg_numel(slot->parameter)}; }

static mg_span shard_of(const mg_bucket *bucket, int rank) {
    const int64_t each = bucket->size / mg_group_size(bucket->data);
    return (mg_span){rank * each, (rank + 1) * each};
}

static bool fits(const mg_bucket *bucket, mg_span span) {
    return span.first >= 0 && span.first % 8 == 0 && span.first <= span.end && span.end <= bucket->size;
}

static bool brings_gradient(const mg_node *leaf) { return !leaf->bucket && leaf->grad[0] && !leaf->stale; }

static int check_layout(const mg_bucket *bucket) {
    bool valid = bucket->n_slots > 0 && bucket->stage >= 0 && bucket->stage <= 3 &&
                 fits(bucket, (mg_span){bucket->decayed, bucket->size}) &&
                 bucket->size % (8L * mg_group_size(bucket->data)) == 0 && (bucket->data || !bucket->stage);
    for (int i = 0; i < bucket->n_counted; i++)
        valid &= fits(bucket, bucket->counted[i]);
    for (int i = 0; i < bucket->n_slots; i++) {
        mg_tensor *parameter = bucket->slots[i].parameter;
        if (!mg_leaf_of(parameter))
            return mg_refuse(MG_EVALUE, "optimizer: a parameter must be a leaf that requires a gradient");
        if (bucket->stage >= 2 && brings_gradient(parameter->node))
            return mg_refuse(MG_ESTATE,
                             "optimizer: ZeRO-%d cannot take over a gradient from before it was made; call "
                             "the model's zero_grad first",
                             bucket->stage);
        if (mg_expect("optimizer", "a parameter", parameter, parameter->shape, bucket->slots[0].parameter) < 0)
            return -1;
        valid &= fits(bucket, span_of(&bucket->slots[i]));
    }
    return valid ? 0 : mg_refuse(MG_EVALUE, "optimizer: the layout of a bucket of %" PRId64 " is broken", bucket->size);
}

static mg_tensor *zeros(const mg_bucket *bucket, mg_dtype dtype, mg_span span) {
    return mg_full(mg_device_of(bucket->slots[0].parameter), dtype, MG_SHAPE(span.end - span.first), 0);
}

static int make_buffers(mg_bucket *bucket, int moments) {
    const mg_span all = {0, bucket->size};
    const mg_dtype dtype = bucket->slots[0].parameter->dtype;
    mg_hold(&bucket->weights, zeros(bucket, dtype, all));
    for (int i = 0; i < bucket->n_slots; i++) {
        mg_tensor *parameter = bucket->slots[i].parameter;
        if (mg_copy_into(mg_flat_view(bucket->weights, bucket->slots[i].first, parameter->shape), parameter) < 0)
            return -1;
    }
    mg_tensor *kept = part_of(bucket->weights, all, bucket->kept);
    mg_hold(&bucket->kept_weights, bucket->stage == 3 ? mg_copy_as(kept, dtype) : kept);
    mg_hold(&bucket->master, mg_as_dtype(bucket->kept_weights, MG_F32));
    if (bucket->stage < 2)
        mg_hold(&bucket->grads, zeros(bucket, MG_F32, all));
    mg_hold(&bucket->kept_grads,
            bucket->stage < 2 ? part_of(bucket->grads, all, bucket->kept) : zeros(bucket, MG_F32, bucket->kept));
    for (int i = 0; i < moments; i++)
        mg_hold(&bucket->moments[i], zeros(bucket, MG_F32, bucket->kept));
    return bucket->master && bucket->kept_grads && bucket->moments[0] && bucket->moments[moments - 1] ? 0 : -1;
}

int mg_fill_bucket(mg_bucket *bucket, int moments) {
    if (check_layout(bucket) < 0)
        return -1;
    bucket->shard = shard_of(bucket, mg_group_rank(bucket->data));
    bucket->kept = bucket->stage ? bucket->shard : (mg_span){0, bucket->size};
    if (make_buffers(bucket, moments) < 0)
        return -1;
    for (int i = 0; i < bucket->n_slots; i++) {
        const mg_slot slot = bucket->slots[i];
        mg_tensor *home = mg_flat_view(bucket->weights, slot.first, slot.parameter->shape);
        mg_tensor *grad = mg_flat_view(bucket->grads, slot.first, slot.parameter->shape);
        if (!home || (bucket->grads && !grad))
            return -1;
        mg_node *leaf = slot.parameter->node;
        if (mg_release_alias(&leaf->grad_alias) < 0 || (brings_gradient(leaf) && mg_copy_into(grad, leaf->grad[0]) < 0))
            return -1;
        mg_set_storage(slot.parameter, home);
        bucket->slots[i].leaf = leaf;
        leaf->stale = !brings_gradient(leaf);
        leaf->refs++;
        leaf->bucket = bucket;
        mg_hold(&leaf->grad[0], grad);
    }
    if (bucket->data || bucket->n_summed)
        mg_follow_backward_passes();
    bucket->weights->storage->bucket = bucket;
    return mg_drop_weights(bucket);
}

void mg_clear_bucket(mg_bucket *bucket) {
    mg_stop_following(bucket);
    if (bucket->weights)
        bucket->weights->storage->bucket = NULL;
    for (const mg_slot *slot = bucket->slots; slot < bucket->slots + bucket->n_slots; slot++) {
        if (slot->leaf && slot->leaf->bucket == bucket)
            slot->leaf->bucket = NULL;
        mg_release_node(slot->leaf);
        mg_release(slot->parameter);
    }
    mg_tensor *held[] = {bucket->weights, bucket->grads,      bucket->kept_weights, bucket->kept_grads,
                         bucket->master,  bucket->moments[0], bucket->moments[1]};
    for (size_t i = 0; i < sizeof held / sizeof(mg_tensor *); i++)
        mg_release(held[i]);
    if (bucket->before)
        bucket->before->after = NULL;
    if (bucket->after)
        bucket->after->before = NULL;
    free(bucket->slots);
    free(bucket->counted);
    free(bucket->summed);
    *bucket = (mg_bucket){0};
}

void mg_unfreeze_in_bucket(mg_tensor *t) {
    const mg_bucket *bucket = t->storage->bucket;
    for (int i = 0; bucket && !t->node && i < bucket->n_slots; i++)
        if (bucket->slots[i].parameter == t)
            mg_attach(t, bucket->slots[i].leaf, 0);
}

/* A master value that still rounds to its weight keeps its finer bits. */
int mg_refresh_master(mg_bucket *bucket) {
    if (bucket->version == bucket->weights->storage->version)
        return 0;
    mg_tensor *kept = bucket->kept_weights, *master = bucket->master;
    if (bucket->stage == 3 &&
        mg_copy_into(kept, part_of(bucket->weights, (mg_span){0, bucket->size}, bucket->kept)) < 0)
        return -1;
    if (master != kept) {
        mg_tensor *unchanged = MG_MAP(MG_EQ, MG_T(mg_copy_as(master, kept->dtype)), MG_T(kept));
        if (mg_copy_into(master, MG_MAP(MG_WHERE, MG_T(unchanged), MG_T(master), MG_T(kept))) < 0)
            return -1;
    }
    bucket->version = bucket->weights->storage->version;
    return 0;
}

mg_tensor *mg_read_slot(const mg_bucket *bucket, const mg_tensor *kept, int slot) {
    const mg_span span = span_of(&bucket->slots[slot]);
    const mg_shape shape = bucket->slots[slot].parameter->shape;
    if (!bucket->stage)
        return mg_flat_view(kept, span.first, shape);
    mg_tensor *out = mg_empty(mg_device_of(kept), kept->dtype, shape);
    if (mg_copy_into(part_of(out, span, bucket->kept), mg_kept_part(bucket, kept, span)) < 0)
        return NULL;
    for (int rank = 0; rank < mg_group_size(bucket->data); rank++) {
        mg_tensor *part = part_of(out, span, shard_of(bucket, rank));
        if (!mg_comm_run(bucket->data, MG_BROADCAST, part, part, rank))
            return NULL;
    }
    return out;
}

int mg_write_slot(const mg_bucket *bucket, mg_tensor *kept, int slot, mg_tensor *values) {
    const mg_span span = span_of(&bucket->slots[slot]);
    if (mg_expect("optimizer", "the state", values, bucket->slots[slot].parameter->shape, values) < 0)
        return -1;
    return mg_copy_into(mg_kept_part(bucket, kept, span), part_of(values, span, bucket->kept));
}

int mg_start_gathering(mg_bucket *bucket) {
    if (mg_alloc_storage(bucket->weights) < 0)
        return -1;
    return mg_comm_start(&bucket->all_gather, bucket->data, MG_ALL_GATHER, bucket->weights, bucket->kept_weights, 0);
}

static int start_if_absent(mg_bucket *bucket) {
    return bucket && bucket->stage == 3 && !mg_has_memory(bucket->weights) ? mg_start_gathering(bucket) : 0;
}

int mg_fetch_weights(mg_bucket *bucket, mg_bucket *next) {
    return start_if_absent(bucket) < 0 || start_if_absent(next) < 0 ? -1 : mg_comm_wait(&bucket->all_gather);
}

int mg_drop_weights(mg_bucket *bucket) {
    if (bucket->stage < 3 || bucket->users)
        return 0;
    if (mg_comm_wait(&bucket->all_gather) < 0 || mg_refresh_master(bucket) < 0)
        return -1;
    mg_free_storage(bucket->weights);
    return 0;
}
