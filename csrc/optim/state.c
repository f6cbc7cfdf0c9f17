/* A bucket's master weights and optimizer states in their storage formats, and access to one parameter's values. */
#include <string.h>

#include "bucket.h"
#include "csrc/ops/tensor_ops.h"

/* ---- Formats ---- */

static int allocate(mg_optimizer_state *state, mg_device *device, int64_t size) {
    const int64_t bytes = mg_state_size(state->format);
    const mg_dtype of_that_size = bytes == 4 ? MG_F32 : bytes == 2 ? MG_BF16 : MG_BOOL;
    mg_hold(&state->values, mg_full(device, of_that_size, MG_SHAPE(size), 0));
    if (mg_is_scaled(state->format))
        mg_hold(&state->scales, mg_full(device, MG_F32, MG_SHAPE(size / MG_STATE_BLOCK), 1));
    return state->values && (state->scales || !mg_is_scaled(state->format)) ? 0 : -1;
}

mg_state_array mg_state_at(const mg_optimizer_state *state, int64_t first) {
    return (mg_state_array){state->format, mg_data_at(state->values, first),
                            state->scales ? mg_data_at(state->scales, first / MG_STATE_BLOCK) : NULL,
                            .is_divisor = !strcmp(state->name, "exp_avg_sq")};
}

static int convert(mg_state_array state, void *model_weights, mg_tensor *values, bool stores) {
    if (!values || !mg_numel(values))
        return values ? 0 : -1;
    return mg_kernels_of(values)->convert_state(
        &(mg_convert_state_args){mg_numel(values), stores, mg_data(values), state, model_weights});
}

/* `values` are whole blocks, the first of which starts where `range` enters the local buffers. */
static int convert_local(const mg_bucket *bucket, const mg_optimizer_state *state, mg_range range, mg_tensor *values,
                         bool stores) {
    const int64_t first = mg_local_range(bucket, range).start;
    return convert(mg_state_at(state, first), mg_data_at(bucket->local_weights, first), values, stores);
}

static mg_tensor *padded_to_blocks(mg_tensor *values, mg_device *device) {
    mg_tensor *padded = mg_full(device, MG_F32, MG_SHAPE(mg_round_up(mg_numel(values), MG_STATE_BLOCK)), 0);
    return mg_copy_into(mg_flat_view(padded, 0, values->shape), values) < 0 ? NULL : padded;
}

mg_tensor *mg_load_state(const mg_bucket *bucket, const mg_optimizer_state *state, mg_range range) {
    mg_tensor *stored = mg_local_view(bucket, state->values, range);
    if (!stored || state->format == MG_STATE_FP32)
        return stored;
    mg_tensor *values = mg_empty(mg_device_of(stored), MG_F32, MG_SHAPE(mg_round_up(mg_numel(stored), MG_STATE_BLOCK)));
    return convert_local(bucket, state, range, values, false) < 0 ? NULL : mg_flat_view(values, 0, stored->shape);
}

/* The reverse. Storing a remainder sets the local weights too. */
static int store_state(const mg_bucket *bucket, const mg_optimizer_state *state, mg_range range, mg_tensor *values) {
    if (!values || state->format == MG_STATE_FP32)
        return mg_copy_into(mg_local_view(bucket, state->values, range), values);
    return convert_local(bucket, state, range, padded_to_blocks(values, mg_device_of(state->values)), true);
}

int mg_allocate_states(mg_bucket *bucket) {
    mg_tensor *weights = bucket->local_weights;
    for (int i = 0; i < bucket->n_states; i++)
        if (allocate(&bucket->states[i], mg_device_of(weights), mg_numel(weights)) < 0)
            return -1;
    bucket->master.name = "master";
    if (bucket->master.format == MG_STATE_FP32) {
        mg_hold(&bucket->master.values, mg_as_dtype(weights, MG_F32));
        return bucket->master.values ? 0 : -1;
    }
    if (allocate(&bucket->master, mg_device_of(weights), mg_numel(weights)) < 0)
        return -1;
    return bucket->master.format == MG_STATE_REMAINDER ? 0
                                                       : store_state(bucket, &bucket->master, bucket->local, weights);
}

const mg_optimizer_state *mg_find_state(const mg_bucket *bucket, const char *name) {
    for (int i = 0; i < bucket->n_states; i++)
        if (!strcmp(name, bucket->states[i].name))
            return &bucket->states[i];
    return bucket->trainable && !strcmp(name, "master") ? &bucket->master : NULL;
}

/* A master value that still rounds to its 16-bit weight was not written to, and keeps its extra precision. A remainder
 * is relative to the weight, so it follows a write by itself. */
int mg_sync_master_weights(mg_bucket *bucket) {
    if (bucket->version == bucket->weights->storage->version)
        return 0;
    mg_tensor *local = bucket->local_weights;
    if (bucket->zero_stage == 3 &&
        mg_copy_into(local, mg_flat_view(bucket->weights, bucket->local.start, local->shape)) < 0)
        return -1;
    if (bucket->trainable && bucket->master.values != local && bucket->master.format != MG_STATE_REMAINDER) {
        mg_tensor *master = mg_load_state(bucket, &bucket->master, bucket->local);
        mg_tensor *unchanged = MG_MAP(MG_EQ, MG_T(mg_copy_as(master, local->dtype)), MG_T(local));
        master = MG_MAP(MG_WHERE, MG_T(unchanged), MG_T(master), MG_T(local));
        if (store_state(bucket, &bucket->master, bucket->local, master) < 0)
            return -1;
    }
    bucket->version = bucket->weights->storage->version;
    return 0;
}

/* ---- One parameter's values ---- */

static mg_tensor *grads_or_weights(const mg_bucket *bucket, const char *name) {
    return !strcmp(name, "grad") ? bucket->local_grads : !strcmp(name, "weight") ? bucket->local_weights : NULL;
}

/* Finds the parameter's range, and brings the buffers up to date. */
static int prepare_access(mg_bucket *bucket, const mg_tensor *parameter, const char *name, mg_range *range) {
    const mg_slot *slot = mg_find_slot(bucket, parameter);
    if (!slot)
        return mg_refuse(MG_ESTATE, "optimizer: the parameter was converted after the optimizer was made");
    if (!mg_find_state(bucket, name) && !grads_or_weights(bucket, name))
        return mg_refuse(MG_EVALUE, "optimizer: the parameter has no state named '%s'", name);
    *range = mg_slot_range(slot);
    return mg_sync_master_weights(bucket);
}

static mg_tensor *local_piece(mg_bucket *bucket, const mg_tensor *parameter, const char *name, mg_range *range) {
    if (prepare_access(bucket, parameter, name, range) < 0)
        return NULL;
    const mg_optimizer_state *state = mg_find_state(bucket, name);
    return state ? mg_load_state(bucket, state, *range) : mg_local_view(bucket, grads_or_weights(bucket, name), *range);
}

mg_tensor *mg_read_piece(mg_bucket *bucket, const mg_tensor *parameter, const char *name) {
    return mg_copy_as(local_piece(bucket, parameter, name, &(mg_range){0}), MG_F32);
}

int mg_write_piece(mg_bucket *bucket, mg_tensor *parameter, const char *name, mg_tensor *values) {
    mg_range range = {0};
    const mg_optimizer_state *state = mg_find_state(bucket, name);
    if (!values || prepare_access(bucket, parameter, name, &range) < 0)
        return -1;
    if (!state)
        return mg_refuse(MG_EVALUE, "optimizer: '%s' is not a state", name);
    mg_tensor *weights = mg_local_view(bucket, bucket->local_weights, range);
    if (!weights || mg_expect("optimizer", "the piece", values, weights->shape, values) < 0 ||
        store_state(bucket, state, range, values) < 0)
        return -1;
    const bool has_copy = state == &bucket->master && state->values != bucket->local_weights;
    return has_copy && state->format != MG_STATE_REMAINDER ? mg_copy_into(weights, values) : 0;
}

mg_tensor *mg_read_buffer(mg_bucket *bucket, const mg_tensor *parameter, const char *name) {
    mg_range range = {0};
    mg_tensor *local = local_piece(bucket, parameter, name, &range);
    if (!local)
        return NULL;
    const mg_dtype dtype = strcmp(name, "weight") ? MG_F32 : parameter->dtype;
    mg_tensor *out = mg_empty(mg_device_of(parameter), dtype, parameter->shape);
    if (mg_copy_into(mg_range_view(out, range, bucket->local), local) < 0)
        return NULL;
    for (int rank = 0; bucket->zero_stage && rank < mg_group_size(bucket->replica_group); rank++) {
        mg_tensor *shard = mg_range_view(out, range, mg_shard_range(bucket, rank));
        if (!mg_comm_run(bucket->replica_group, MG_BROADCAST, shard, shard, rank))
            return NULL;
    }
    return out;
}

/* The model weights that go with these master weights. */
static mg_tensor *weights_of_master(const mg_bucket *bucket, mg_tensor *master) {
    if (bucket->master.format != MG_STATE_REMAINDER)
        return master;
    mg_tensor *padded = padded_to_blocks(master, mg_device_of(bucket->weights));
    mg_tensor *weights = padded ? mg_empty(mg_device_of(padded), MG_BF16, padded->shape) : NULL;
    const mg_state_array remainders = {MG_STATE_REMAINDER, weights ? mg_data(mg_empty_like(weights)) : NULL};
    if (!remainders.data || convert(remainders, mg_data(weights), padded, true) < 0)
        return NULL;
    return mg_flat_view(weights, 0, master->shape);
}

int mg_write_buffer(mg_bucket *bucket, mg_tensor *parameter, const char *name, mg_tensor *values) {
    mg_range range = {0};
    if (!values || prepare_access(bucket, parameter, name, &range) < 0 || mg_wait_for_weights(bucket) < 0 ||
        mg_expect("optimizer", "the state", values, parameter->shape, values) < 0)
        return -1;
    mg_tensor *local = mg_range_view(values, range, bucket->local);
    if (!strcmp(name, "grad"))
        return mg_copy_into(mg_local_view(bucket, bucket->local_grads, range), local);
    const mg_optimizer_state *state = mg_find_state(bucket, strcmp(name, "weight") ? name : "master");
    if (state && store_state(bucket, state, range, local) < 0)
        return -1;
    if (state && state != &bucket->master)
        return 0;
    bucket->version = ++bucket->weights->storage->version;
    bucket->slots[mg_find_slot(bucket, parameter) - bucket->slots].is_rounded = false;
    mg_tensor *weights = weights_of_master(bucket, values);
    if (bucket->zero_stage == 3 && mg_copy_into(mg_local_view(bucket, bucket->local_weights, range),
                                                mg_range_view(weights, range, bucket->local)) < 0)
        return -1;
    return mg_has_memory(bucket->weights) ? mg_copy_into(parameter, weights) : 0;
}
