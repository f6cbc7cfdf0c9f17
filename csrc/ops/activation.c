/* An MLP's activation on its own, for when the linear layer that reads it is a user's. */
#include "activation.h"

#include <inttypes.h>

static int activation_backward(mg_node *n) {
    mg_activation_args args = *(mg_activation_args *)n->attrs;
    mg_tensor *x = mg_writable(n->saved[0]), *y = mg_writable(n->grad[0]);
    args.x = mg_data(x);
    args.y = mg_data(y);
    return !x || !y || (mg_numel(y) && mg_kernels_of(x)->activation_backward(&args) < 0) ? -1
                                                                                         : mg_accumulate_grad(n, 0, x);
}

mg_tensor *mg_activate(mg_tensor *x, mg_activation function, mg_gate gate) {
    if (mg_expect_float("activation", "the input", x) < 0)
        return NULL;
    if (function > MG_IDENTITY || gate > MG_GATE_SECOND)
        return mg_fail(MG_EVALUE, "activation: there is no function %u with gate %u", function, gate);
    if (gate && mg_cols(x) % 2)
        return mg_fail(MG_EVALUE, "activation: a gate needs an even width, not %" PRId64, mg_cols(x));
    const int64_t cols = gate ? mg_cols(x) / 2 : mg_cols(x);
    mg_tensor *y = mg_empty(mg_device_of(x), x->dtype, mg_with_cols(x, cols));
    const mg_activation_args args = {x->dtype, function, gate, mg_rows(x), cols, mg_data(x), mg_data(y)};
    if (!y || (mg_numel(y) && mg_kernels_of(x)->activation_forward(&args) < 0))
        return NULL;
    return mg_record(y, &(mg_op){"activation", activation_backward, {x}, {x}, MG_ATTRS(args)});
}
