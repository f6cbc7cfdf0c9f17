/* Ops that only rearrange elements. */
#include "tensor_ops.h"

mg_strided_view mg_contiguous_view(mg_shape shape) {
    mg_strided_view view = {.shape = shape};
    for (int64_t axis = shape.ndim - 1, stride = 1; axis >= 0; stride *= shape.dim[axis--])
        view.stride[axis] = stride;
    return view;
}

static bool is_contiguous(mg_strided_view view) {
    const mg_strided_view contiguous = mg_contiguous_view(view.shape);
    for (int axis = 0; axis < view.shape.ndim; axis++)
        if (view.shape.dim[axis] > 1 && view.stride[axis] != contiguous.stride[axis])
            return false;
    return true;
}

static mg_operand view_operand(const mg_tensor *x, mg_strided_view view) {
    mg_operand operand = {.data = mg_data_at(x, view.first), .dtype = x->dtype};
    for (int axis = 0; axis < view.shape.ndim; axis++)
        operand.stride[axis] = view.stride[axis];
    return operand;
}

int mg_write_view(mg_tensor *x, mg_strided_view view, mg_tensor *value) {
    if (!x || !(value = mg_to_device(mg_expand(mg_detach(value), view.shape), mg_device_of(x))))
        return -1;
    if (value->storage == x->storage && !(value = mg_copy_as(value, value->dtype)))
        return -1;
    const mg_operand from = mg_operand_of(value, view.shape);
    const bool integer = !mg_is_float(x->dtype) && !mg_is_float(value->dtype);
    return mg_launch_map(mg_device_of(x), MG_COPY, integer, view.shape, view_operand(x, view), &from);
}

static int view_backward(mg_node *n) {
    const mg_strided_view view = *(mg_strided_view *)n->attrs;
    const mg_edge *x = &n->in[0];
    const bool covers = mg_shape_numel(view.shape) == mg_shape_numel(x->shape);
    if (covers && is_contiguous(view))
        return mg_accumulate_grad(n, 0, n->grad[0]);
    mg_tensor *grad = covers ? mg_empty(x->device, x->dtype, x->shape) : mg_full(x->device, x->dtype, x->shape, 0);
    return mg_write_view(grad, view, n->grad[0]) < 0 ? -1 : mg_accumulate_grad(n, 0, grad);
}

mg_tensor *mg_read_view(mg_tensor *x, mg_strided_view view) {
    if (!x)
        return NULL;
    const bool copies = !is_contiguous(view);
    mg_tensor *out = copies ? mg_empty(mg_device_of(x), x->dtype, view.shape) : mg_flat_view(x, view.first, view.shape);
    const mg_operand from = view_operand(x, view);
    if (!out || (copies && mg_launch_map(mg_device_of(x), MG_COPY, !mg_is_float(x->dtype), view.shape,
                                         mg_operand_of(out, view.shape), &from) < 0))
        return NULL;
    return mg_record(out, &(mg_op){"view", view_backward, .in = {x}, MG_ATTRS(view)});
}

mg_tensor *mg_reshape(mg_tensor *x, mg_shape shape) {
    if (!x)
        return NULL;
    mg_shape result = shape;
    int64_t known = 1;
    int inferred_axis = -1;
    bool valid = true;
    for (int axis = 0; axis < shape.ndim; axis++) {
        if (shape.dim[axis] == -1 && inferred_axis < 0)
            inferred_axis = axis;
        else if (shape.dim[axis] < 0 || __builtin_mul_overflow(known, shape.dim[axis], &known))
            valid = false;
    }
    if (inferred_axis >= 0 && valid && known)
        result.dim[inferred_axis] = mg_numel(x) / known;
    if (!valid || (inferred_axis >= 0 && !known) || mg_shape_numel(result) != mg_numel(x))
        return mg_fail(MG_EVALUE, "cannot reshape %s to %s", mg_shape_str(x->shape).text, mg_shape_str(shape).text);
    return mg_read_view(x, mg_contiguous_view(result));
}

mg_tensor *mg_permute(mg_tensor *x, const int *axes) {
    if (!x)
        return NULL;
    const mg_strided_view contiguous = mg_contiguous_view(x->shape);
    mg_strided_view view = contiguous;
    unsigned seen = 0;
    for (int i = 0; i < x->shape.ndim; i++) {
        if (seen >> axes[i] & 1)
            return mg_fail(MG_EVALUE, "permute: axis %d is named twice", axes[i]);
        seen |= 1u << axes[i];
        view.shape.dim[i] = x->shape.dim[axes[i]];
        view.stride[i] = contiguous.stride[axes[i]];
    }
    return mg_read_view(x, view);
}

static mg_strided_view narrowed(mg_shape shape, int axis, int64_t first, int64_t count) {
    mg_strided_view view = mg_contiguous_view(shape);
    view.first = first * view.stride[axis];
    view.shape.dim[axis] = count;
    return view;
}

mg_tensor *mg_narrow(mg_tensor *x, int axis, int64_t first, int64_t count) {
    return x ? mg_read_view(x, narrowed(x->shape, axis, first, count)) : NULL;
}

static int expand_backward(mg_node *n) { return mg_accumulate_grad(n, 0, mg_sum_to(n->grad[0], n->in[0].shape)); }

mg_tensor *mg_expand(mg_tensor *x, mg_shape shape) {
    if (!x || mg_same_shape(x->shape, shape))
        return x;
    mg_tensor *out = mg_empty(mg_device_of(x), x->dtype, shape);
    return mg_copy_into(out, x) < 0 ? NULL : mg_record(out, &(mg_op){"expand", expand_backward, .in = {x}});
}

static int concatenate_backward(mg_node *n) {
    const int axis = *(int *)n->attrs;
    int64_t first = 0;
    for (int i = 0; i < n->n_in; first += n->in[i++].shape.dim[axis])
        if (mg_needs_input_grad(n, i) &&
            mg_accumulate_grad(n, i, mg_narrow(n->grad[0], axis, first, n->in[i].shape.dim[axis])) < 0)
            return -1;
    return 0;
}

mg_tensor *mg_concatenate(mg_tensor *const *parts, int count, int axis) {
    if (!parts[0])
        return NULL;
    mg_shape shape = parts[0]->shape;
    int64_t total = 0;
    for (int i = 0; i < count; i++) {
        if (!parts[i])
            return NULL;
        shape.dim[axis] = parts[i]->shape.dim[axis];
        if (mg_expect("cat", "a part", parts[i], shape, parts[0]) < 0)
            return NULL;
        total += shape.dim[axis];
    }
    shape.dim[axis] = total;
    mg_tensor *out = mg_empty(mg_device_of(parts[0]), parts[0]->dtype, shape);
    int64_t first = 0;
    for (int i = 0; i < count; first += parts[i++]->shape.dim[axis])
        if (mg_write_view(out, narrowed(shape, axis, first, parts[i]->shape.dim[axis]), parts[i]) < 0)
            return NULL;
    if (!mg_any_requires_grad(parts, count))
        return out;
    mg_node *node = mg_new_node("cat", concatenate_backward, parts, count, 1, sizeof axis);
    if (!node)
        return NULL;
    *(int *)node->attrs = axis;
    mg_attach(out, node, 0);
    mg_release_node(node);
    return out;
}
