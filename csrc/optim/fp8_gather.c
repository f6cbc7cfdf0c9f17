/* All-gathers a bucket of FP8 layers' weights in FP8, which halves the bytes.
 *
 * Each rank casts its shard with the scales of the whole weights, so the gathered bytes are those that the layers would
 * have cast, and become their cached casts. The other ranks' shards of the 16-bit weights get the same, rounded values.
 * This rank's own shard stays exact. */
#include "fp8_gather.h"

#include <stdlib.h>

typedef struct {
    mg_fp8_state *state;
    mg_fp8_tensor scales; /* a cast without its bytes */
} fp8_slot;

struct mg_fp8_shard {
    mg_tensor *bytes, *gathered; /* the second exists while an all-gather runs */
    uint64_t version;            /* of the weights that were cast */
    fp8_slot slots[];
};

void mg_drop_fp8_shard(mg_bucket *bucket) {
    mg_fp8_shard *shard = bucket->fp8_shard;
    if (!shard)
        return;
    if (bucket->zero_stage == 3)
        mg_drop_fp8_weights(bucket);
    for (int i = 0; i < bucket->n_slots; i++) {
        mg_release_fp8(shard->slots[i].state);
        mg_hold_fp8(&shard->slots[i].scales, (mg_fp8_tensor){0});
    }
    mg_release(shard->bytes);
    mg_release(shard->gathered);
    free(shard);
    bucket->fp8_shard = NULL;
}

void mg_drop_fp8_weights(const mg_bucket *bucket) {
    for (int i = 0; bucket->fp8_shard && i < bucket->n_slots; i++)
        mg_drop_fp8_weight(bucket->fp8_shard->slots[i].state);
}

int mg_check_exact_weight(const mg_tensor *weight) {
    const mg_bucket *bucket = weight->storage->bucket;
    for (int i = 0; bucket && bucket->gathers_fp8 && i < bucket->n_slots; i++)
        if (bucket->slots[i].is_rounded && bucket->slots[i].parameter->offset == weight->offset)
            return mg_refuse(MG_ESTATE,
                             "under fp8_param_gather, training leaves a part of this weight rounded to FP8. To "
                             "evaluate, generate, copy or convert, first call optimizer.fp8.gather_exact_weights() on "
                             "all ranks");
    return 0;
}

static mg_tensor *slot_view(const mg_tensor *full, const mg_slot *slot) {
    return mg_flat_view(full, slot->offset, slot->parameter->shape);
}

static mg_tensor *shard_view(const mg_bucket *bucket, const mg_tensor *full) {
    return mg_flat_view(full, bucket->shard.start, bucket->local_weights->shape);
}

/* ---- Casting the shard ---- */

static int64_t amax_count(const mg_fp8_state *state, const mg_tensor *weight) {
    const int64_t tiles = mg_fp8_scale_count(MG_BLOCKS_2D, mg_rows(weight), mg_cols(weight));
    return state->blockwise ? tiles : mg_needs_amax(state) ? MG_FP8_ALIGNMENT / 4 : 0;
}

/* The amaxes of all weights or of their tiles, one weight after another. Their bits order as integers do. */
static mg_tensor *all_reduced_amaxes(const mg_bucket *bucket, const mg_tensor *own) {
    const mg_kernels *kernels = mg_kernels_of(own);
    int64_t count = 0, at = 0;
    for (int i = 0; i < bucket->n_slots; i++)
        count += amax_count(bucket->fp8_shard->slots[i].state, bucket->slots[i].parameter);
    mg_tensor *amaxes = mg_full(mg_device_of(own), MG_I32, MG_SHAPE(count), 0);
    for (int i = 0; amaxes && i < bucket->n_slots; i++) {
        const mg_fp8_state *state = bucket->fp8_shard->slots[i].state;
        const mg_tensor *weight = bucket->slots[i].parameter;
        const void *x = mg_data_at(own, bucket->slots[i].offset);
        float *amax = mg_data_at(amaxes, at);
        const mg_fp8_cast_args tiles = {own->dtype,      MG_E4M3, MG_BLOCKS_2D, mg_rows(weight),
                                        mg_cols(weight), x,       .amax = amax};
        if ((state->blockwise && kernels->fp8_cast(&tiles) < 0) ||
            (mg_needs_amax(state) && kernels->fp8_amax(&(mg_fp8_amax_args){own->dtype, mg_numel(weight), x, amax}) < 0))
            return NULL;
        at += amax_count(state, weight);
    }
    return mg_comm_run(bucket->replica_group, MG_ALL_REDUCE_MAX, amaxes, amaxes, 0);
}

/* Only the scales of the transposed cast are kept, and they differ from q's only in blocks. */
static int cast_slot(const mg_bucket *bucket, int i, const mg_tensor *weight, mg_tensor *amax) {
    fp8_slot *slot = &bucket->fp8_shard->slots[i];
    const bool blockwise = slot->state->blockwise;
    const mg_range range = mg_slot_range(&bucket->slots[i]);
    mg_fp8_tensor cast = {.amax = amax};
    mg_fp8_cast_args args;
    if (!weight || !amax ||
        mg_prepare_fp8_cast(slot->state, MG_FP8_WEIGHT, weight, MG_FP8_Q | (blockwise ? MG_FP8_TRANSPOSED : 0), &cast,
                            &args) < 0)
        return -1;
    args.x = mg_data(weight);
    args.scale_from_amax = blockwise ? mg_data(amax) : args.scale_from_amax;
    if (mg_kernels_of(weight)->fp8_cast(&args) < 0 ||
        mg_copy_into(mg_local_view(bucket, bucket->fp8_shard->bytes, range),
                     mg_range_view(cast.q.data, range, bucket->local)) < 0)
        return -1;
    const mg_fp8_operand q = {NULL, cast.q.scale_inv, args.scaling};
    mg_hold_fp8(&slot->scales,
                (mg_fp8_tensor){q, {NULL, blockwise ? cast.transposed.scale_inv : q.scale_inv, q.scaling}});
    return 0;
}

/* Tiles cross the borders of shards, so this casts whole weights that have zeros outside the shard. */
static int cast_slots(mg_bucket *bucket) {
    mg_fp8_shard *shard = bucket->fp8_shard;
    mg_device *device = mg_device_of(bucket->weights);
    mg_tensor *own = mg_full(device, bucket->weights->dtype, bucket->weights->shape, 0), *amaxes;
    mg_hold(&shard->bytes, mg_full(device, MG_E4M3, bucket->local_weights->shape, 0));
    if (!shard->bytes || mg_copy_into(shard_view(bucket, own), bucket->local_weights) < 0 ||
        !(amaxes = all_reduced_amaxes(bucket, own)))
        return -1;
    int64_t at = 0;
    int status = 0;
    for (int i = 0; status == 0 && i < bucket->n_slots; i++) {
        const int64_t count = amax_count(shard->slots[i].state, bucket->slots[i].parameter);
        const mg_scope scope = mg_open_scope();
        status = cast_slot(bucket, i, slot_view(own, &bucket->slots[i]), mg_flat_view(amaxes, at, MG_SHAPE(count)));
        mg_close_scope(scope);
        at += count;
    }
    return status;
}

int mg_gather_in_fp8(mg_bucket *bucket, mg_fp8_state *const *states) {
    for (int i = 0; i < bucket->n_slots; i++)
        if (mg_check_fp8("optimizer", states[i], bucket->slots[i].parameter) < 0)
            return -1;
    if (mg_wait_for_weights(bucket) < 0 || mg_sync_master_weights(bucket) < 0)
        return -1;
    mg_drop_fp8_shard(bucket);
    mg_fp8_shard *shard = mg_calloc(1, sizeof *shard + (size_t)bucket->n_slots * sizeof(fp8_slot));
    if (!(bucket->fp8_shard = shard))
        return -1;
    shard->version = bucket->weights->storage->version;
    for (int i = 0; i < bucket->n_slots; i++)
        shard->slots[i].state = mg_retain_fp8(states[i]);
    if (cast_slots(bucket) < 0) {
        mg_drop_fp8_shard(bucket);
        return -1;
    }
    return bucket->zero_stage < 3 ? mg_start_all_gather(bucket) : 0;
}

int mg_gather_in_16_bits(mg_bucket *bucket) {
    if (mg_wait_for_weights(bucket) < 0)
        return -1;
    mg_drop_fp8_shard(bucket);
    bool is_rounded = false;
    for (int i = 0; i < bucket->n_slots; i++) {
        is_rounded |= bucket->slots[i].is_rounded;
        bucket->slots[i].is_rounded = false;
    }
    if (!is_rounded || !mg_has_memory(bucket->weights))
        return 0;
    return mg_start_all_gather(bucket) < 0 ? -1 : mg_wait_for_weights(bucket);
}

/* ---- The all-gather ---- */

bool mg_has_fp8_shard(const mg_bucket *bucket) {
    return bucket->fp8_shard && bucket->fp8_shard->version == bucket->weights->storage->version;
}

int mg_start_fp8_gather(mg_bucket *bucket) {
    mg_fp8_shard *shard = bucket->fp8_shard;
    mg_hold(&shard->gathered, mg_empty(mg_device_of(shard->bytes), MG_E4M3, bucket->weights->shape));
    return mg_start_bucket_collective(bucket, &bucket->all_gather, MG_ALL_GATHER, shard->gathered, shard->bytes);
}

static int unpack_slot(const mg_tensor *weight, const fp8_slot *slot, mg_tensor *bytes) {
    const int64_t rows = mg_rows(weight), cols = mg_cols(weight);
    mg_fp8_tensor cast = slot->scales;
    if (!(cast.q.data = bytes) ||
        !(cast.transposed.data = mg_empty(mg_device_of(weight), MG_E4M3, MG_SHAPE(cols, rows))))
        return -1;
    const mg_kernels *kernels = mg_kernels_of(weight);
    const mg_fp8_transpose_args transpose = {rows, cols, mg_data(bytes), mg_data(cast.transposed.data)};
    const mg_fp8_dequantize_args dequantize = {mg_fp8_matrix_of(cast.q), rows, cols, weight->dtype, mg_data(weight)};
    if (kernels->fp8_transpose(&transpose) < 0 || kernels->fp8_dequantize(&dequantize) < 0)
        return -1;
    return mg_cache_fp8_weight(slot->state, weight, cast);
}

int mg_finish_fp8_gather(mg_bucket *bucket) {
    mg_fp8_shard *shard = bucket->fp8_shard;
    if (!shard || !shard->gathered)
        return 0;
    const mg_scope scope = mg_open_scope();
    mg_tensor *gathered = mg_scoped(shard->gathered), *exact = bucket->local_weights;
    shard->gathered = NULL;
    exact = bucket->zero_stage == 3 ? exact : mg_copy_as(exact, exact->dtype);
    int status = exact ? 0 : -1;
    for (int i = 0; status == 0 && i < bucket->n_slots; i++) {
        bucket->slots[i].is_rounded = true;
        status = unpack_slot(bucket->slots[i].parameter, &shard->slots[i], slot_view(gathered, &bucket->slots[i]));
    }
    if (exact && mg_copy_into(shard_view(bucket, bucket->weights), exact) < 0)
        status = -1;
    mg_close_scope(scope);
    if (bucket->zero_stage < 3)
        mg_drop_fp8_shard(bucket);
    return status;
}
