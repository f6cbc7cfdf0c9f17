/* Cross-entropy, alone and fused with the output projection. The gradient overwrites the logits in the backward pass,
 * when each token's weight is known: so fp16 is scaled before it rounds, and a weight of 0 selects. */
#include <inttypes.h>

#include "fused.h"

enum { LOGITS, LABELS, LSE, X, WEIGHT };

typedef struct {
    mg_classes classes;
    float weight_grad_scale;
} loss_attrs;

static mg_loss_args arguments(const mg_tensor *logits, mg_tensor *const *saved, int64_t classes) {
    return (mg_loss_args){logits->dtype,   mg_rows(logits),        mg_cols(logits),           classes,
                          mg_data(logits), mg_data(saved[LABELS]), .lse = mg_data(saved[LSE])};
}

static mg_tensor *logit_gradient(const mg_node *n) {
    mg_tensor *grad = mg_writable(n->saved[LOGITS]);
    if (!grad)
        return NULL;
    mg_loss_args args = arguments(grad, n->saved, ((loss_attrs *)n->attrs)->classes.count);
    args.weights = mg_data(n->grad[0]);
    return args.rows && mg_kernels_of(grad)->loss_backward(&args) < 0 ? NULL : grad;
}

static int cross_entropy_backward(mg_node *n) { return mg_send(n, 0, logit_gradient(n)); }

static int head_loss_backward(mg_node *n) {
    mg_tensor *grad = logit_gradient(n);
    if (!grad || (mg_wants(n, 0) && mg_send(n, 0, mg_project_input_gradient(grad, n->saved[WEIGHT])) < 0))
        return -1;
    return mg_project_parameter_gradients(n, grad, n->saved[X], ((loss_attrs *)n->attrs)->weight_grad_scale);
}

/* Replaces this rank's [2, rows] of log-sum-exps and labels' logits by those of all classes. */
static int combine_ranks(mg_tensor *statistics, const mg_group *group) {
    const int64_t ranks = mg_group_size(group), rows = mg_numel(statistics) / 2;
    mg_tensor *all = mg_empty(mg_device_of(statistics), MG_F32, MG_SHAPE(ranks, 2, rows));
    all = mg_transfer_now(group, MG_ALL_GATHER, all, statistics, 0);
    mg_tensor *lse = mg_narrow(all, 1, 0, 1), *top = mg_reduce(MG_MAX, lse, 0);
    mg_tensor *sum = mg_reduce(MG_SUM, MG_MAP(MG_EXP, MG_T(MG_MAP(MG_SUB, MG_T(lse), MG_T(top)))), 0);
    mg_tensor *both[] = {MG_MAP(MG_ADD, MG_T(top), MG_T(MG_MAP(MG_LOG, MG_T(sum)))),
                         mg_reduce(MG_SUM, mg_narrow(all, 1, 1, 1), 0)};
    return both[0] && both[1] ? mg_copy_into(statistics, mg_reshape(mg_concatenate(both, 2, 1), statistics->shape))
                              : -1;
}

/* Finds the losses of the logits in `op`, completes what it saves, and records it. */
static mg_tensor *record_losses(mg_op op, mg_tensor *labels) {
    const mg_tensor *logits = op.saved[LOGITS];
    const mg_classes classes = ((const loss_attrs *)op.attrs)->classes;
    if (!labels || mg_expect_float(op.name, "the logits", logits) < 0 ||
        mg_expect(op.name, "the tensor of labels", labels, mg_row_shape(logits), labels) < 0)
        return NULL;
    if (classes.count < !classes.group || classes.count > mg_cols(logits))
        return mg_fail(MG_EVALUE, "%s: %" PRId64 " classes, but %" PRId64 " logits", op.name, classes.count,
                       mg_cols(logits));
    mg_tensor *statistics = mg_empty(mg_device_of(logits), MG_F32, MG_SHAPE(2, mg_numel(labels)));
    mg_tensor *lse = mg_window(statistics, 0, labels->shape);
    mg_tensor *picked = mg_window(statistics, mg_numel(labels), labels->shape);
    op.saved[LABELS] = mg_to_device(mg_own_indices(labels, classes.first, classes.count), mg_device_of(logits));
    op.saved[LSE] = lse;
    mg_loss_args args = arguments(logits, op.saved, classes.count);
    args.picked = mg_data(picked);
    if (!lse || !picked || !args.labels || (args.rows && mg_kernels_of(logits)->loss_forward(&args) < 0) ||
        (classes.group && combine_ranks(statistics, classes.group) < 0))
        return NULL;
    return mg_record(MG_MAP(MG_SUB, MG_T(lse), MG_T(picked)), &op);
}

mg_tensor *mg_cross_entropy(mg_tensor *logits, mg_tensor *labels, mg_classes classes) {
    const loss_attrs attrs = {classes, 1};
    return record_losses((mg_op){"cross_entropy", cross_entropy_backward, {logits}, {logits}, MG_ATTRS(attrs)}, labels);
}

mg_tensor *mg_head_loss(mg_tensor *x, mg_tensor *weight, mg_tensor *labels, mg_classes classes,
                        float weight_grad_scale) {
    const loss_attrs attrs = {classes, weight_grad_scale};
    mg_tensor *logits = labels ? mg_project("head", x, (mg_affine){weight, NULL}) : NULL;
    const mg_op op = {"head", head_loss_backward, {x, weight}, {logits, [X] = x, [WEIGHT] = weight}, MG_ATTRS(attrs)};
    return record_losses(op, labels);
}
