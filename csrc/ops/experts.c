/* The experts' MLPs as grouped GEMMs over the slots sorted by expert. The backward pass needs only x and fc1's output:
 * it recomputes the activation, and gets a weight's gradient from fc2's input gradient instead of from its output. */
#include "experts.h"

#include <inttypes.h>

enum { X, FC1, FC2, FC1_BIAS, FC2_BIAS, WEIGHTS }; /* a node's inputs */
/* What it saves. mg_save_norm_input fixes the first two, and uses the next two. */
enum { SAVED_X, SAVED_FC1, SAVED_FC2 = 4, SAVED_FC2_BIAS, SAVED_HIDDEN, SAVED_ROWS };

typedef struct {
    mg_linear_state state;
    mg_expert_rows rows;
    mg_activation function;
    mg_gate gate;
    mg_fp8_state *fc1_fp8, *fc2_fp8;
    mg_tensor *fc1_amax, *fc2_amax; /* of their inputs, so that the recomputed ones get the same scales */
} experts_attrs;

static void drop_attrs(void *held) {
    experts_attrs *attrs = held;
    mg_drop_cached(&attrs->state.input);
    mg_release_fp8(attrs->fc1_fp8);
    mg_release_fp8(attrs->fc2_fp8);
    mg_release(attrs->fc1_amax);
    mg_release(attrs->fc2_amax);
}

/* Allocates the arrays of `rows` in one tensor, and fills them. */
static mg_tensor *sort_by_expert(mg_expert_rows *rows, mg_tensor *ids, const mg_tensor *weights, int first_expert) {
    const int64_t slots = mg_slots(rows), capacity = rows->capacity;
    mg_tensor *arrays = mg_empty(mg_device_of(weights), MG_I32, MG_SHAPE(slots + 3 * capacity + rows->experts + 1));
    if (!arrays || !(ids = mg_to_device(ids, mg_device_of(weights))))
        return NULL;
    rows->row = mg_data(arrays);
    rows->token = mg_data_at(arrays, slots);
    rows->expert = mg_data_at(arrays, slots + capacity);
    rows->weight = mg_data_at(arrays, slots + 2 * capacity);
    rows->offsets = mg_data_at(arrays, slots + 3 * capacity);
    const mg_expert_sort_args args = {*rows, first_expert, mg_data(ids), mg_data(weights)};
    return (slots ? mg_kernels_of(arrays)->sort_by_expert(&args) : mg_fill(arrays, 0)) < 0 ? NULL : arrays;
}

static mg_tensor *combine(const mg_tensor *in, const mg_expert_rows *rows, const mg_tensor *bias) {
    mg_tensor *y = in ? mg_empty(mg_device_of(in), in->dtype, MG_SHAPE(rows->tokens, mg_cols(in))) : NULL;
    if (!y || !mg_numel(y))
        return y;
    const mg_combine_args args = {y->dtype, *rows, mg_cols(y), mg_data(bias), mg_data(in), mg_data(y)};
    return mg_kernels_of(y)->combine_forward(&args) < 0 ? NULL : y;
}

/* Accumulates the gradients of FC1 or FC2 and of its bias, from its output's gradient and its input. */
static int wgrad(mg_node *n, int matrix, const mg_grouped_operand *dy, mg_tensor *input) {
    const experts_attrs *attrs = n->attrs;
    const int bias = matrix == FC1 ? FC1_BIAS : FC2_BIAS;
    const bool has_tokens = attrs->rows.tokens > 0;
    if (mg_needs_input_grad(n, bias)) {
        const mg_grouped_wgrad_args args = {dy->values->dtype,
                                            attrs->rows,
                                            mg_cols(dy->values),
                                            .a = mg_data(dy->values),
                                            .c = mg_data(mg_grad_buffer(n, bias, NULL)),
                                            .gathers_a = dy->is_gathered};
        if (!args.c || (has_tokens && mg_kernels_of(dy->values)->expert_bias_gradient(&args) < 0))
            return -1;
    }
    if (!mg_needs_input_grad(n, matrix))
        return 0;
    bool fresh = false;
    mg_tensor *d_weight = mg_grad_buffer(n, matrix, has_tokens ? &fresh : NULL);
    if (!d_weight || !has_tokens)
        return d_weight ? 0 : -1;
    const mg_grouped_operand x = {input, matrix == FC1, matrix == FC1 ? attrs->fc1_amax : attrs->fc2_amax};
    return mg_grouped_wgrad(d_weight, !fresh, matrix == FC1 ? attrs->fc1_fp8 : attrs->fc2_fp8, &attrs->rows, dy, &x);
}

static int weights_gradient(mg_node *n, const mg_tensor *dots) {
    const mg_tensor *dy = n->grad[0];
    mg_tensor *d_weights = mg_empty(mg_device_of(dy), MG_F32, n->in[WEIGHTS].shape);
    const mg_combine_args args = {dy->dtype,
                                  ((experts_attrs *)n->attrs)->rows,
                                  mg_cols(dy),
                                  mg_data(n->saved[SAVED_FC2_BIAS]),
                                  .dy = mg_data(dy),
                                  .dots = mg_data(dots),
                                  .dots_per_row = mg_cols(dots),
                                  .d_weights = mg_data(d_weights)};
    if (!d_weights || (mg_numel(dy) && mg_kernels_of(dy)->combine_backward(&args) < 0))
        return -1;
    return mg_accumulate_grad(n, WEIGHTS, d_weights);
}

/* The backward pass of fc2 and the activation, which replaces `hidden` by its gradient. */
static int fc2_backward(mg_node *n, mg_tensor *hidden) {
    const experts_attrs *attrs = n->attrs;
    const mg_grouped_linear fc2 = {n->saved[SAVED_FC2], .fp8 = attrs->fc2_fp8};
    mg_grouped_operand dy = {n->grad[0], true};
    const mg_shape dots_shape = MG_SHAPE(attrs->rows.capacity, mg_ceil_div(mg_cols(fc2.weight), MG_DOT_COLS));
    mg_tensor *dots = mg_empty(mg_device_of(hidden), MG_F32, dots_shape);
    const mg_grouped_gemm_args args = {.rows = attrs->rows,
                                       .epilogue = MG_ACTIVATE_BACKWARD,
                                       .function = attrs->function,
                                       .gate = attrs->gate,
                                       .hidden = mg_data(hidden),
                                       .dots = mg_data(dots)};
    mg_tensor *activated = dots ? mg_grouped_gemm(&fc2, &dy, args) : NULL;
    if (!activated || wgrad(n, FC2, &dy, activated) < 0)
        return -1;
    return mg_needs_input_grad(n, WEIGHTS) ? weights_gradient(n, dots) : 0;
}

static int fc1_dgrad(mg_node *n, mg_grouped_operand *d_hidden) {
    const experts_attrs *attrs = n->attrs;
    const mg_grouped_linear fc1 = {n->saved[SAVED_FC1], .fp8 = attrs->fc1_fp8};
    const mg_tensor *dx_rows = mg_grouped_gemm(&fc1, d_hidden, (mg_grouped_gemm_args){.rows = attrs->rows});
    return mg_accumulate_grad(n, X, combine(dx_rows, &attrs->rows, NULL));
}

/* Each of the three steps frees its temporary tensors before the next. */
static int experts_backward(mg_node *n) {
    mg_grouped_operand d_hidden = {n->saved[SAVED_HIDDEN]};
    const mg_scope scope = mg_open_scope();
    int status = fc2_backward(n, d_hidden.values);
    mg_close_scope(scope);
    if (status == 0 && mg_needs_input_grad(n, X))
        status = fc1_dgrad(n, &d_hidden);
    mg_retain(d_hidden.amax);
    mg_close_scope(scope);
    if (status == 0)
        status = wgrad(n, FC1, &d_hidden, mg_needs_input_grad(n, FC1) ? mg_linear_input(n) : NULL);
    mg_release(d_hidden.amax);
    return status;
}

static int check_parameters(const mg_experts_params *p) {
    const mg_tensor *fc2 = p->fc2.weight;
    if (!p->fc1.weight || mg_expect_float("experts", "fc2", fc2) < 0)
        return -1;
    if (p->function > MG_IDENTITY || p->gate > MG_GATE_SECOND)
        return mg_refuse(MG_EVALUE, "experts: there is no activation %u with gate %u", p->function, p->gate);
    if (fc2->shape.ndim != 3 || !mg_numel(fc2))
        return mg_refuse(MG_EVALUE, "experts: fc2 has shape %s, expected [experts, hidden size, width], none of them 0",
                         mg_shape_str(fc2->shape).text);
    const int64_t experts = fc2->shape.dim[0], d = fc2->shape.dim[1], width = (p->gate ? 2 : 1) * mg_cols(fc2);
    if (experts * mg_max(d, width) > INT32_MAX / 2)
        return mg_refuse(MG_EVALUE, "experts: fc2 has shape %s, and the stacked matrices must have under 2^30 rows",
                         mg_shape_str(fc2->shape).text);
    if (p->first_expert < 0)
        return mg_refuse(MG_EVALUE, "experts: first_expert is %d, expected 0 or more", p->first_expert);
    if (mg_expect("experts", "fc1", p->fc1.weight, MG_SHAPE(experts, width, d), fc2) < 0 ||
        (p->fc1.bias && mg_expect("experts", "fc1's bias", p->fc1.bias, MG_SHAPE(experts, width), fc2) < 0))
        return -1;
    if ((p->fc1.fp8 && mg_check_grouped_fp8("experts", p->fc1.fp8, p->fc1.weight) < 0) ||
        (p->fc2.fp8 && mg_check_grouped_fp8("experts", p->fc2.fp8, fc2) < 0))
        return -1;
    return p->fc2.bias ? mg_expect("experts", "fc2's bias", p->fc2.bias, MG_SHAPE(experts, d), fc2) : 0;
}

static int check_inputs(const mg_tensor *x, const mg_tensor *ids, const mg_tensor *weights,
                        const mg_experts_params *p) {
    if (mg_expect("experts", "the input", x, MG_SHAPE(mg_rows(x), mg_cols(p->fc1.weight)), p->fc1.weight) < 0)
        return -1;
    if (ids->dtype != MG_I32 || weights->dtype != MG_F32)
        return mg_refuse(MG_ETYPE, "experts: the ids are %s and the weights %s, expected int32 and float32",
                         mg_dtype_name(ids->dtype), mg_dtype_name(weights->dtype));
    if (mg_device_of(weights) != mg_device_of(x))
        return mg_refuse(MG_EVALUE, "experts: the weights are on %s, and the input on %s", mg_device_of(weights)->name,
                         mg_device_of(x)->name);
    const mg_shape shape = MG_SHAPE(mg_rows(x), mg_max(mg_cols(ids), 1));
    if (mg_expect("experts", "the array of ids", ids, shape, ids) < 0 ||
        mg_expect("experts", "the array of weights", weights, shape, weights) < 0)
        return -1;
    if (mg_max(mg_numel(ids), mg_cols(ids)) > INT32_MAX / 2)
        return mg_refuse(MG_EVALUE, "experts: the ids have shape %s, expected under 2^30", mg_shape_str(shape).text);
    if (p->weights_on_input && mg_cols(ids) != 1)
        return mg_refuse(MG_EVALUE, "experts: weights on the input need one expert for each token, not %" PRId64,
                         mg_cols(ids));
    return 0;
}

mg_tensor *mg_experts(mg_tensor *x, mg_tensor *ids, mg_tensor *weights, const mg_experts_params *p) {
    if (!x || !ids || !weights || check_parameters(p) < 0 || check_inputs(x, ids, weights, p) < 0)
        return NULL;
    if (p->weights_on_input && (!(x = mg_cast(MG_MAP(MG_MUL, MG_T(x), MG_T(weights)), x->dtype)) ||
                                !(weights = mg_full(mg_device_of(x), MG_F32, weights->shape, 1))))
        return NULL;
    const int64_t capacity = p->max_rows < 0 ? mg_numel(ids) : mg_min(mg_max(p->max_rows, 1), mg_numel(ids));
    experts_attrs attrs = {.rows = {mg_rows(x), (int)mg_cols(ids), (int)p->fc1.weight->shape.dim[0], capacity},
                           .function = p->function,
                           .gate = p->gate};
    mg_tensor *arrays = sort_by_expert(&attrs.rows, ids, weights, p->first_expert);
    const mg_shape hidden_shape = MG_SHAPE(attrs.rows.capacity, p->fc1.weight->shape.dim[1]);
    mg_tensor *hidden = arrays ? mg_empty(mg_device_of(x), x->dtype, hidden_shape) : NULL;
    if (!hidden)
        return NULL;
    const mg_grouped_gemm_args up = {.rows = attrs.rows,
                                     .trans_b = true,
                                     .epilogue = MG_ACTIVATE,
                                     .function = p->function,
                                     .gate = p->gate,
                                     .bias = mg_data(p->fc1.bias),
                                     .hidden = mg_data(hidden)};
    mg_grouped_operand input = {x, true}, activated = {mg_grouped_gemm(&p->fc1, &input, up)};
    const mg_tensor *outputs =
        mg_grouped_gemm(&p->fc2, &activated, (mg_grouped_gemm_args){.rows = attrs.rows, .trans_b = true});
    mg_op op = {"experts",
                experts_backward,
                {x, p->fc1.weight, p->fc2.weight, p->fc1.bias, p->fc2.bias, weights},
                {x, p->fc1.weight, [SAVED_FC2] = p->fc2.weight, p->fc2.bias, hidden, arrays},
                MG_ATTRS(attrs)};
    const mg_tensor *cached = mg_save_norm_input(&op);
    mg_tensor *y = mg_record(combine(outputs, &attrs.rows, p->fc2.bias), &op);
    if (!y || !y->node)
        return y;
    experts_attrs *held = y->node->attrs;
    y->node->drop_attrs = drop_attrs;
    held->fc1_fp8 = mg_retain_fp8(p->fc1.fp8), held->fc1_amax = mg_retain(input.amax);
    held->fc2_fp8 = mg_retain_fp8(p->fc2.fp8), held->fc2_amax = mg_retain(activated.amax);
    if (cached)
        mg_cache_activation(&held->state.input, cached);
    return y;
}
