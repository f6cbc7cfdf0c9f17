#include "optimizer.h"

#include "csrc/ops/tensor_ops.h"

static bool opens_with_layer(const mg_bucket *bucket) { return bucket->replica_group && !bucket->spans_layers; }

void mg_link_buckets(const mg_optimizer *optimizer) {
    for (int b = 0; b < optimizer->n_buckets; b++) {
        mg_bucket *bucket = optimizer->buckets[b], *previous = NULL;
        bucket->index_in_group = 0;
        for (int i = 0; i < b; i++) {
            mg_bucket *earlier = optimizer->buckets[i];
            bucket->index_in_group += earlier->replica_group == bucket->replica_group;
            if (earlier != bucket && earlier->layer == bucket->layer && opens_with_layer(earlier))
                previous = earlier;
        }
        if (previous && opens_with_layer(bucket) && !previous->next_in_layer && !bucket->previous_in_layer &&
            !bucket->next_in_layer) {
            previous->next_in_layer = bucket;
            bucket->previous_in_layer = previous;
        }
    }
}

int mg_for_each_bucket(const mg_optimizer *optimizer, int (*run)(mg_bucket *)) {
    for (int i = 0; i < optimizer->n_buckets; i++) {
        const mg_scope scope = mg_open_scope();
        const int status = run(optimizer->buckets[i]);
        mg_close_scope(scope);
        if (status < 0)
            return -1;
    }
    return 0;
}

int mg_sync_grads(const mg_optimizer *optimizer) {
    return mg_for_each_bucket(optimizer, mg_start_grad_sync) < 0 ? -1
                                                                 : mg_for_each_bucket(optimizer, mg_finish_grad_sync);
}

/* ---- Norms and counts over the model ---- */

typedef int accumulate_fn(mg_tensor *total, mg_tensor *values);

/* The kernel takes a multiple of 8 elements. */
int mg_add_squares(mg_tensor *total, mg_tensor *values) {
    const int64_t n = mg_numel(values), aligned = n / 8 * 8;
    if (aligned && mg_kernels_of(total)->sum_squares(
                       &(mg_sum_squares_args){values->dtype, mg_data(values), aligned, mg_data(total)}) < 0)
        return -1;
    if (n == aligned)
        return 0;
    mg_tensor *tail = mg_as_dtype(mg_flat_view(values, aligned, MG_SHAPE(n - aligned)), MG_F32);
    return mg_add_column_sums(total, mg_flat_view(MG_MAP(MG_MUL, MG_T(tail), MG_T(tail)), 0, MG_SHAPE(n - aligned, 1)));
}

static int add_nonzero(mg_tensor *total, mg_tensor *values) {
    return mg_add_into(total, mg_reshape(mg_reduce(MG_SUM, MG_MAP(MG_NE, MG_T(values), MG_F(0)), -1), MG_SCALAR_SHAPE));
}

static mg_device *device_of(const mg_optimizer *optimizer) {
    return optimizer->n_buckets ? mg_device_of(optimizer->buckets[0]->weights) : mg_default_device;
}

static bool trains_anything(const mg_optimizer *optimizer) {
    for (int i = 0; i < optimizer->n_buckets; i++)
        if (optimizer->buckets[i]->trainable)
            return true;
    return false;
}

/* Accumulates over the gradients, or else the master weights, of this rank. Exactly one rank counts each element. */
static mg_tensor *local_sum(const mg_optimizer *optimizer, bool grads, accumulate_fn *add, mg_dtype dtype) {
    if (!optimizer->world && !trains_anything(optimizer))
        return mg_fail(MG_ESTATE, "optimizer: there are no parameters to train");
    if ((grads ? mg_sync_grads(optimizer) : mg_for_each_bucket(optimizer, mg_sync_master_weights)) < 0)
        return NULL;
    mg_tensor *total = mg_full(device_of(optimizer), dtype, MG_SCALAR_SHAPE, 0);
    for (int b = 0; total && b < optimizer->n_buckets; b++) {
        const mg_bucket *bucket = optimizer->buckets[b];
        for (int i = 0; total && i < bucket->n_norm_ranges; i++) {
            const mg_range range = {mg_max(bucket->norm_ranges[i].start, bucket->shard.start),
                                    mg_min(bucket->norm_ranges[i].end, bucket->shard.end)};
            const mg_scope scope = mg_open_scope();
            mg_tensor *values = grads ? mg_local_view(bucket, bucket->local_grads, range)
                                      : mg_load_state(bucket, &bucket->master, range);
            if (!values || (mg_numel(values) && add(total, values) < 0))
                total = NULL;
            mg_close_scope(scope);
        }
    }
    return total;
}

mg_tensor *mg_parameter_norm(const mg_optimizer *optimizer) {
    return MG_MAP(MG_SQRT, MG_T(mg_all_reduce(optimizer->world, local_sum(optimizer, false, mg_add_squares, MG_F32))));
}

mg_tensor *mg_count_nonzero_gradients(const mg_optimizer *optimizer) {
    return mg_all_reduce(optimizer->world, local_sum(optimizer, true, add_nonzero, MG_I64));
}

/* Returns a number whose sum over the world is 0 if the ranks of each replica group have the same `bucket_order`, and
 * resets that. The hashes are shortened so that fp32 adds them exactly. */
static int64_t take_order_checksum(const mg_optimizer *optimizer) {
    const uint32_t modulus = ((1U << 20) / (uint32_t)optimizer->world->size) | 1;
    int64_t checksum = 0;
    for (int b = 0; b < optimizer->n_buckets; b++) {
        mg_group *group = optimizer->buckets[b]->replica_group;
        if (group) {
            checksum += (int64_t)(group->bucket_order % modulus) * (group->rank ? -1 : group->size - 1);
            group->bucket_order = 0;
        }
    }
    return checksum;
}

/* The checksum travels in the norm's all-reduce, so the check needs no collective of its own, and no wait. */
static mg_tensor *checked_grad_norm(const mg_optimizer *optimizer) {
    mg_tensor *squares = local_sum(optimizer, true, mg_add_squares, MG_F32);
    if (!squares || !optimizer->world)
        return MG_MAP(MG_SQRT, MG_T(squares));
    mg_tensor *pair = mg_full(mg_device_of(squares), MG_F32, MG_SHAPE(2), (double)take_order_checksum(optimizer));
    mg_tensor *sum = mg_flat_view(pair, 0, MG_SCALAR_SHAPE), *checksum = mg_flat_view(pair, 1, MG_SCALAR_SHAPE);
    if (mg_copy_into(sum, squares) < 0 || !mg_all_reduce(optimizer->world, pair))
        return NULL;
    mg_tensor *differs = MG_MAP(MG_NE, MG_T(checksum), MG_F(0));
    return MG_MAP(MG_WHERE, MG_T(differs), MG_F(-INFINITY), MG_T(MG_MAP(MG_SQRT, MG_T(sum))));
}

/* ---- The step ---- */

/* The states that each rule's kernel takes as its first and second moment. */
static const char *const MOMENTS[][2] = {[MG_ADAMW] = {"exp_avg", "exp_avg_sq"},
                                         [MG_SGD] = {"momentum_buffer"},
                                         [MG_LION] = {"lion_momentum"},
                                         [MG_MUON] = {"muon_momentum"}};

static int check_buckets(const mg_optimizer *optimizer, int n_groups) {
    for (int b = 0; b < optimizer->n_buckets; b++) {
        const mg_bucket *bucket = optimizer->buckets[b];
        const char *const *moments = MOMENTS[bucket->rule];
        for (int i = 0; bucket->trainable && i < mg_moment_count(bucket->rule); i++)
            if (!mg_find_state(bucket, moments[i]))
                return mg_refuse(MG_EVALUE, "optimizer: state_names lacks '%s', which the update needs", moments[i]);
        for (int i = 0; i < bucket->n_segments; i++)
            if (bucket->segments[i].param_group < 0 || bucket->segments[i].param_group >= n_groups)
                return mg_refuse(MG_EVALUE, "optimizer: parameter group %d is missing; there are %d",
                                 bucket->segments[i].param_group, n_groups);
    }
    return 0;
}

mg_optimizer_args mg_update_args(const mg_step *step, const mg_bucket *bucket, mg_range range, const mg_slot *slot) {
    const mg_segment *segment = bucket->segments;
    while (segment < bucket->segments + bucket->n_segments - 1 && segment->range.end <= range.start)
        segment++;
    const mg_param_group group = step->groups[segment->param_group];
    const double beta1 = bucket->rule == MG_SGD || bucket->rule == MG_MUON ? group.momentum : group.beta1;
    const mg_range local = mg_local_range(bucket, range);
    const double number = (double)step->optimizer->steps + 1;
    mg_optimizer_args args = {
        .rule = bucket->rule,
        .n = local.end - local.start,
        .grad_dtype = bucket->grad_dtype,
        .model_dtype = bucket->weights->dtype,
        .grad = mg_data_at(bucket->local_grads, local.start),
        .grad_scale = mg_data(step->factor),
        .master = mg_state_at(&bucket->master, local.start),
        .model_weights = bucket->weights->dtype == MG_F32 ? NULL : mg_data_at(bucket->local_weights, local.start),
        .lr = (float)group.lr,
        .weight_decay = segment->decays ? (float)group.weight_decay : 0,
        .beta1 = (float)beta1,
        .beta2 = (float)group.beta2,
        .one_minus_beta1 = (float)(1 - beta1),
        .one_minus_beta2 = (float)(1 - group.beta2),
        .eps = (float)group.eps,
        .bias_correction1 = (float)(1 / (1 - pow(beta1, number))),
        .bias_correction2 = (float)(1 / (1 - pow(group.beta2, number))),
        .nesterov = group.nesterov,
    };
    const uint64_t key = mg_fold_in(0, (uint64_t)step->optimizer->steps);
    args.master.rounding = mg_fold_in(key, 2) | 1;
    for (int i = 0; i < mg_moment_count(bucket->rule); i++) {
        args.moments[i] = mg_state_at(mg_find_state(bucket, MOMENTS[bucket->rule][i]), local.start);
        args.moments[i].rounding = mg_fold_in(key, (uint64_t)i) | 1;
    }
    if (slot)
        args.coords = (mg_shard_coords){bucket->local.start + local.start - slot->offset,
                                        slot->positions ? mg_numel(slot->positions) : 0, slot->whole_width, slot->inner,
                                        mg_data(slot->positions)};
    return args;
}

int mg_launch_update(const mg_bucket *bucket, mg_optimizer_args args) {
    const mg_scope scope = mg_open_scope();
    const int status = args.n ? mg_kernels_of(bucket->weights)->optimizer_step(&args) : 0;
    mg_close_scope(scope);
    return status;
}

static bool rounds_stochastically(const mg_bucket *bucket) {
    bool rounds = mg_is_scaled(bucket->master.format);
    for (int i = 0; i < bucket->n_states; i++)
        rounds |= bucket->states[i].format != MG_STATE_FP32;
    return rounds;
}

/* Stochastic rounding takes a launch for each parameter, since it is keyed by the index in the full parameter. */
static int update_bucket(const mg_step *step, const mg_bucket *bucket) {
    const bool by_slot = rounds_stochastically(bucket);
    for (int i = 0; i < (by_slot ? bucket->n_slots : bucket->n_segments); i++) {
        const mg_slot *slot = by_slot ? &bucket->slots[i] : NULL;
        const mg_range range = slot ? (mg_range){slot->offset, mg_round_up(mg_slot_range(slot).end, MG_STATE_BLOCK)}
                                    : bucket->segments[i].range;
        if (range.end > range.start && mg_launch_update(bucket, mg_update_args(step, bucket, range, slot)) < 0)
            return -1;
    }
    return 0;
}

static int start_all_gather(mg_bucket *bucket) {
    if (!bucket->trainable)
        return 0;
    bucket->version = ++bucket->weights->storage->version;
    if (bucket->gathers_fp8 && bucket->zero_stage < 3) /* that waits for the new scales */
        return 0;
    return bucket->zero_stage && mg_has_memory(bucket->weights) ? mg_start_all_gather(bucket) : 0;
}

int mg_all_gather_updated_weights(const mg_optimizer *optimizer) {
    return mg_for_each_bucket(optimizer, start_all_gather) < 0 ? -1
                                                               : mg_for_each_bucket(optimizer, mg_wait_for_weights);
}

/* Each bucket's all-gather overlaps the updates of those after it. */
static int update_buckets(const mg_step *step) {
    const mg_optimizer *optimizer = step->optimizer;
    if (mg_muon_step(step) < 0)
        return -1;
    for (int i = 0; i < optimizer->n_buckets; i++) {
        mg_bucket *bucket = optimizer->buckets[i];
        if ((bucket->rule != MG_MUON && update_bucket(step, bucket) < 0) || start_all_gather(bucket) < 0)
            return -1;
    }
    return mg_for_each_bucket(optimizer, mg_wait_for_weights);
}

static int prepare_update(mg_bucket *bucket) {
    return mg_reshard_weights(bucket) < 0 ? -1 : mg_sync_master_weights(bucket);
}

static mg_tensor *as_scalar(const mg_optimizer *optimizer, mg_tensor *t) {
    return mg_to_device(mg_as_dtype(mg_reshape(mg_detach(t), MG_SCALAR_SHAPE), MG_F32), device_of(optimizer));
}

mg_tensor *mg_begin_update(const mg_optimizer *optimizer, mg_tensor *grad_scale) {
    mg_tensor *norm = mg_for_each_bucket(optimizer, prepare_update) < 0 ? NULL : checked_grad_norm(optimizer);
    return norm ? MG_MAP(MG_MUL, MG_T(norm), MG_T(as_scalar(optimizer, grad_scale))) : NULL;
}

mg_tensor *mg_optimizer_step(mg_optimizer *optimizer, const mg_param_group *groups, int n_groups, double clip,
                             mg_tensor *grad_scale) {
    if (check_buckets(optimizer, n_groups) < 0 || !(grad_scale = as_scalar(optimizer, grad_scale)))
        return NULL;
    mg_tensor *norm = mg_begin_update(optimizer, grad_scale);
    /* norm - norm is NaN unless the norm is finite, and the kernel skips the update if its factor is NaN. */
    mg_tensor *factor = MG_MAP(MG_ADD, MG_T(grad_scale), MG_T(MG_MAP(MG_SUB, MG_T(norm), MG_T(norm))));
    if (clip > 0) {
        mg_tensor *ratio = MG_MAP(MG_DIV, MG_F(clip), MG_T(MG_MAP(MG_ADD, MG_T(norm), MG_F(1e-6))));
        factor = MG_MAP(MG_MUL, MG_T(factor), MG_T(MG_MAP(MG_MINIMUM, MG_T(ratio), MG_F(1))));
    }
    return factor && update_buckets(&(mg_step){optimizer, groups, factor}) == 0 ? norm : NULL;
}
