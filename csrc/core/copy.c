#include "copy.h"

mg_operand mg_operand_of(const mg_tensor *t, mg_shape shape) {
    mg_operand operand = {.data = mg_data(t), .dtype = t->dtype};
    int64_t stride = 1;
    for (int i = t->shape.ndim - 1, axis = shape.ndim - 1; i >= 0; i--, axis--) {
        operand.stride[axis] = t->shape.dim[i] == 1 ? 0 : stride;
        stride *= t->shape.dim[i];
    }
    return operand;
}

int mg_launch_map(mg_device *device, mg_map_op op, bool integer, mg_shape shape, mg_operand out, const mg_operand *in) {
    if (!mg_shape_numel(shape))
        return 0;
    mg_map_args args = {.op = op, .integer = integer, .shape = {1}, .out = out};
    for (int i = 0; i < mg_arity(op); i++)
        args.in[i] = in[i];
    mg_operand *operands[] = {&args.out, &args.in[0], &args.in[1], &args.in[2]};
    for (int axis = 0; axis < shape.ndim; axis++) {
        if (shape.dim[axis] == 1)
            continue;
        bool merges = args.ndim > 0;
        for (int i = 0; merges && i < 4; i++)
            merges = operands[i]->stride[args.ndim - 1] == operands[i]->stride[axis] * shape.dim[axis];
        if (!merges)
            args.shape[args.ndim++] = 1;
        args.shape[args.ndim - 1] *= shape.dim[axis];
        for (int i = 0; i < 4; i++)
            operands[i]->stride[args.ndim - 1] = operands[i]->stride[axis];
    }
    args.ndim += !args.ndim;
    return device->kernels->map(&args);
}

int mg_fill(mg_tensor *t, double value) {
    if (!t)
        return -1;
    const mg_operand constant = {.value = t->dtype == MG_BOOL ? value != 0 : value};
    return mg_launch_map(mg_device_of(t), MG_COPY, !mg_is_float(t->dtype), t->shape, mg_operand_of(t, t->shape),
                         &constant);
}

mg_tensor *mg_full(mg_device *device, mg_dtype dtype, mg_shape shape, double value) {
    mg_tensor *t = mg_empty(device, dtype, shape);
    return mg_fill(t, value) < 0 ? NULL : t;
}

static int update(mg_map_op op, mg_tensor *to, mg_tensor *from) {
    if (!to || !(from = mg_to_device(from, mg_device_of(to))))
        return -1;
    const int extra = to->shape.ndim - from->shape.ndim;
    bool fits = extra >= 0;
    for (int i = 0; fits && i < from->shape.ndim; i++)
        fits = from->shape.dim[i] == 1 || from->shape.dim[i] == to->shape.dim[extra + i];
    if (!fits)
        return mg_refuse(MG_EVALUE, "shape %s does not broadcast to %s", mg_shape_str(from->shape).text,
                         mg_shape_str(to->shape).text);
    const mg_operand in[] = {mg_operand_of(from, to->shape), mg_operand_of(to, to->shape)};
    const bool integer = !mg_is_float(from->dtype) && !mg_is_float(to->dtype);
    return mg_launch_map(mg_device_of(to), op, integer, to->shape, in[1], in);
}

int mg_copy_into(mg_tensor *to, mg_tensor *from) { return update(MG_COPY, to, from); }
int mg_add_into(mg_tensor *to, mg_tensor *from) { return update(MG_ADD, to, from); }

mg_tensor *mg_copy_as(mg_tensor *t, mg_dtype dtype) {
    mg_tensor *copy = t ? mg_empty(mg_device_of(t), dtype, t->shape) : NULL;
    return mg_copy_into(copy, t) < 0 ? NULL : copy;
}

mg_tensor *mg_as_dtype(mg_tensor *t, mg_dtype dtype) { return !t || t->dtype == dtype ? t : mg_copy_as(t, dtype); }
mg_tensor *mg_writable(mg_tensor *t) { return !t || mg_is_unique(t) ? t : mg_copy_as(t, t->dtype); }
