#include "optimizer.h"

#include "csrc/ops/small.h"

int mg_add_unit(mg_optimizer *optimizer, mg_tensor *const *parameters, const bool *decays, int count) {
    if (optimizer->units && mg_device_of(optimizer->units->weights) != mg_device_of(parameters[0]))
        return mg_refuse(MG_EVALUE, "optimizer: the parameters are on more than one device");
    mg_unit **end = &optimizer->units;
    while (*end)
        end = &(*end)->next;
    *end = mg_new_unit(parameters, decays, count, optimizer->is_sgd ? 1 : 2);
    return *end ? 0 : -1;
}

void mg_clear_optimizer(mg_optimizer *optimizer) {
    for (mg_unit *unit; (unit = optimizer->units);) {
        optimizer->units = unit->next;
        mg_free_unit(unit);
    }
}

static mg_tensor *zero(const mg_optimizer *optimizer, mg_dtype dtype) {
    if (!optimizer->units)
        return mg_fail(MG_ESTATE, "optimizer: there are no parameters to train");
    return mg_full(mg_device_of(optimizer->units->weights), dtype, MG_SCALAR_SHAPE, 0);
}

static mg_tensor *norm_of(const mg_optimizer *optimizer, bool gradients) {
    mg_tensor *total = zero(optimizer, MG_F32);
    for (mg_unit *unit = optimizer->units; total && unit; unit = unit->next) {
        const float *values = mg_data(gradients ? unit->grads : unit->master);
        if ((gradients && mg_settle_gradients(unit) < 0) ||
            (unit->size && mg_kernels_of(total)->sum_squares(values, unit->size, mg_data(total)) < 0))
            return NULL;
    }
    return MG_MAP(MG_SQRT, MG_T(total));
}

static int update_range(const mg_unit *unit, mg_update_args args, int64_t first, int64_t end) {
    args.n = end - first;
    args.grad = mg_data_at(unit->grads, first);
    args.master = mg_data_at(unit->master, first);
    args.moment = mg_data_at(unit->moments[0], first);
    args.second_moment = unit->moments[1] ? mg_data_at(unit->moments[1], first) : NULL;
    args.copy = unit->weights == unit->master ? NULL : mg_data_at(unit->weights, first);
    args.copy_dtype = unit->weights->dtype;
    return args.n ? mg_kernels_of(unit->master)->update(&args) : 0;
}

mg_tensor *mg_optimizer_step(mg_optimizer *optimizer, double lr, double weight_decay, double clip,
                             mg_tensor *grad_scale) {
    mg_tensor *norm = norm_of(optimizer, true);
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
    const mg_update_args undecayed = {
        .grad_scale = mg_data(factor),
        .lr = (float)lr,
        .beta1 = (float)beta1,
        .beta2 = (float)beta2,
        .one_minus_beta1 = (float)(1 - beta1),
        .one_minus_beta2 = (float)(1 - beta2),
        .eps = (float)optimizer->eps,
        .correction1 = (float)(1 / (1 - pow(beta1, step))),
        .correction2 = (float)(1 / (1 - pow(beta2, step))),
    };
    mg_update_args decayed = undecayed;
    decayed.weight_decay = (float)weight_decay;
    for (const mg_unit *unit = optimizer->units; factor && unit; unit = unit->next) {
        unit->weights->storage->version++;
        if (update_range(unit, decayed, 0, unit->decayed) < 0 ||
            update_range(unit, undecayed, unit->decayed, unit->size) < 0)
            return NULL;
    }
    return factor ? norm : NULL;
}

mg_tensor *mg_parameter_norm(const mg_optimizer *optimizer) { return norm_of(optimizer, false); }

mg_tensor *mg_count_zero_gradients(const mg_optimizer *optimizer) {
    mg_tensor *total = zero(optimizer, MG_I64);
    for (mg_unit *unit = optimizer->units; total && unit; unit = unit->next) {
        const mg_scope scope = mg_open_scope();
        int status = mg_settle_gradients(unit);
        for (int i = 0; status == 0 && i < unit->count; i++) {
            mg_tensor *is_zero = MG_MAP(MG_EQ, MG_T(mg_leaf_grad(unit->slots[i].parameter)), MG_F(0));
            status = mg_add_into(total, mg_reshape(mg_reduce(MG_SUM, is_zero, -1), MG_SCALAR_SHAPE));
        }
        mg_close_scope(scope);
        if (status < 0)
            return NULL;
    }
    return total;
}
