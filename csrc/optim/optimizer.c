#include "optimizer.h"

#include "csrc/ops/tensor_ops.h"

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

int mg_sum_gradients(const mg_optimizer *optimizer) {
    return mg_for_each_bucket(optimizer, mg_start_summing) < 0 ? -1 : mg_for_each_bucket(optimizer, mg_finish_summing);
}

typedef int fold_fn(mg_tensor *total, mg_tensor *values);

static int add_squares(mg_tensor *total, mg_tensor *values) {
    const int64_t n = mg_numel(values), whole = n / 8 * 8;
    if (whole && mg_kernels_of(total)->sum_squares(&(mg_sum_squares_args){mg_data(values), whole, mg_data(total)}) < 0)
        return -1;
    mg_tensor *rest = mg_flat_view(values, whole, MG_SHAPE(n - whole));
    return n == whole ? 0
                      : mg_add_column_sums(
                            total, mg_flat_view(MG_MAP(MG_MUL, MG_T(rest), MG_T(rest)), 0, MG_SHAPE(n - whole, 1)));
}

static int add_nonzero(mg_tensor *total, mg_tensor *values) {
    return mg_add_into(total, mg_reshape(mg_reduce(MG_SUM, MG_MAP(MG_NE, MG_T(values), MG_F(0)), -1), MG_SCALAR_SHAPE));
}

/* Folds each entry of the whole model once, on whichever rank counts it. */
static mg_tensor *fold_model(const mg_optimizer *optimizer, bool gradients, fold_fn *fold, mg_dtype dtype) {
    if (!optimizer->n_buckets && !optimizer->world)
        return mg_fail(MG_ESTATE, "optimizer: there are no parameters to train");
    if ((gradients ? mg_sum_gradients(optimizer) : mg_for_each_bucket(optimizer, mg_refresh_master)) < 0)
        return NULL;
    mg_device *device = optimizer->n_buckets ? mg_device_of(optimizer->buckets[0]->weights) : mg_default_device;
    mg_tensor *total = mg_full(device, dtype, MG_SCALAR_SHAPE, 0);
    for (int u = 0; total && u < optimizer->n_buckets; u++) {
        const mg_bucket *bucket = optimizer->buckets[u];
        for (int i = 0; total && i < bucket->n_counted; i++) {
            const mg_span span = {mg_max(bucket->counted[i].first, bucket->shard.first),
                                  mg_min(bucket->counted[i].end, bucket->shard.end)};
            const mg_scope scope = mg_open_scope();
            mg_tensor *values = mg_kept_part(bucket, gradients ? bucket->kept_grads : bucket->master, span);
            if (!values || (mg_numel(values) && fold(total, values) < 0))
                total = NULL;
            mg_close_scope(scope);
        }
    }
    return mg_all_reduce(optimizer->world, total);
}

static mg_tensor *norm_of(const mg_optimizer *optimizer, bool gradients) {
    return MG_MAP(MG_SQRT, MG_T(fold_model(optimizer, gradients, add_squares, MG_F32)));
}

/* `first` and `end` count within what the rank keeps. */
static int update_range(const mg_bucket *bucket, mg_optimizer_args args, int64_t first, int64_t end) {
    args.n = end - first;
    args.grad = mg_data_at(bucket->kept_grads, first);
    args.master = mg_data_at(bucket->master, first);
    args.exp_avg = mg_data_at(bucket->moments[0], first);
    args.exp_avg_sq = bucket->moments[1] ? mg_data_at(bucket->moments[1], first) : NULL;
    args.model_weights = bucket->kept_weights == bucket->master ? NULL : mg_data_at(bucket->kept_weights, first);
    args.model_dtype = bucket->weights->dtype;
    return args.n ? mg_kernels_of(bucket->master)->optimizer_step(&args) : 0;
}

static int update_bucket(mg_bucket *bucket, mg_optimizer_args args, float weight_decay) {
    const int64_t end = mg_numel(bucket->master), border = mg_min(mg_max(bucket->decayed - bucket->kept.first, 0), end);
    if (update_range(bucket, args, border, end) < 0)
        return -1;
    args.weight_decay = weight_decay;
    bucket->version = ++bucket->weights->storage->version;
    if (update_range(bucket, args, 0, border) < 0)
        return -1;
    return bucket->stage && mg_has_memory(bucket->weights) ? mg_start_gathering(bucket) : 0;
}

static int ready_for_update(mg_bucket *bucket) { return mg_drop_weights(bucket) < 0 ? -1 : mg_refresh_master(bucket); }

static int finish_gathering(mg_bucket *bucket) { return mg_comm_wait(&bucket->all_gather); }

mg_tensor *mg_optimizer_step(mg_optimizer *optimizer, double lr, double weight_decay, double clip,
                             mg_tensor *grad_scale) {
    mg_tensor *norm = mg_for_each_bucket(optimizer, ready_for_update) < 0 ? NULL : norm_of(optimizer, true);
    if (!norm || !(grad_scale = mg_to_device(mg_as_dtype(mg_reshape(mg_detach(grad_scale), MG_SCALAR_SHAPE), MG_F32),
                                             mg_device_of(norm))))
        return NULL;
    norm = MG_MAP(MG_MUL, MG_T(norm), MG_T(grad_scale));
    /* norm - norm is NaN unless the norm is finite, and that is how the kernel learns to skip the step. */
    mg_tensor *factor = MG_MAP(MG_ADD, MG_T(grad_scale), MG_T(MG_MAP(MG_SUB, MG_T(norm), MG_T(norm))));
    if (clip > 0) {
        mg_tensor *ratio = MG_MAP(MG_DIV, MG_F(clip), MG_T(MG_MAP(MG_ADD, MG_T(norm), MG_F(1e-6))));
        factor = MG_MAP(MG_MUL, MG_T(factor), MG_T(MG_MAP(MG_MINIMUM, MG_T(ratio), MG_F(1))));
    }
    const double step = (double)optimizer->steps + 1, beta1 = optimizer->beta1, beta2 = optimizer->beta2;
    const mg_optimizer_args args = {
        .grad_scale = mg_data(factor),
        .lr = (float)lr,
        .beta1 = (float)beta1,
        .beta2 = (float)beta2,
        .one_minus_beta1 = (float)(1 - beta1),
        .one_minus_beta2 = (float)(1 - beta2),
        .eps = (float)optimizer->eps,
        .bias_correction1 = (float)(1 / (1 - pow(beta1, step))),
        .bias_correction2 = (float)(1 / (1 - pow(beta2, step))),
    };
    for (int i = 0; factor && i < optimizer->n_buckets; i++)
        if (update_bucket(optimizer->buckets[i], args, (float)weight_decay) < 0)
            return NULL;
    return factor && mg_for_each_bucket(optimizer, finish_gathering) == 0 ? norm : NULL;
}

mg_tensor *mg_parameter_norm(const mg_optimizer *optimizer) { return norm_of(optimizer, false); }

mg_tensor *mg_count_nonzero_gradients(const mg_optimizer *optimizer) {
    return fold_model(optimizer, true, add_nonzero, MG_I64);
}
