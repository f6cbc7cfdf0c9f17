/* Vocabulary-parallel cross-entropy, alone and fused with the LM head.
 *
 * The gradient overwrites the logits in the backward pass, when each token's loss weight is known. So an fp16 gradient
 * includes the loss scale before it is rounded, and a weight of 0 gives exact zeros. On a GPU, in bf16 and without
 * tensor parallelism, the forward pass writes the unweighted gradient instead, and the backward pass applies the
 * weights to x and dx, which are much smaller.
 *
 * The LM head works through the tokens in chunks that depend only on the shapes. It either saves all the logits, or
 * holds one chunk's at a time and recomputes them in the backward pass, to the same bits. */
#include <inttypes.h>

#include "fused.h"

enum { LOGITS, LABELS, LSE, X, WEIGHT };

typedef struct {
    mg_vocab_range vocab;
    float weight_grad_scale;
    bool defers_weights;
    float softcap;
} loss_attrs;

int mg_check_softcap(const char *op, float softcap) {
    if (softcap == 0 || (softcap >= 1e-30f && softcap <= 1e30f))
        return 0;
    return mg_refuse(MG_EVALUE, "%s: the soft cap is %g, expected 1e-30 to 1e30, or 0 for none", op, softcap);
}

/* `logits` are those of the rows from `first` on. */
static mg_loss_args arguments(const mg_tensor *logits, mg_tensor *const *saved, int64_t first,
                              const loss_attrs *attrs) {
    return (mg_loss_args){logits->dtype,
                          mg_rows(logits),
                          mg_cols(logits),
                          attrs->vocab.count,
                          mg_data(logits),
                          mg_data_at(saved[LABELS], first),
                          .lse = mg_data_at(saved[LSE], first),
                          .softcap = attrs->softcap};
}

static mg_tensor *logits_to_gradient(const mg_node *n, mg_tensor *logits, int64_t first) {
    if (!logits)
        return NULL;
    mg_loss_args args = arguments(logits, n->saved, first, n->attrs);
    args.weights = mg_data_at(n->grad[0], first);
    return args.rows && mg_kernels_of(logits)->loss_backward(&args) < 0 ? NULL : logits;
}

/* Replaces this rank's log-sum-exps and target logits, [2, rows], by those of the full vocabulary. */
static int combine_vocab_shards(mg_tensor *statistics, const mg_group *group) {
    const int64_t ranks = mg_group_size(group), rows = mg_numel(statistics) / 2;
    mg_tensor *all = mg_empty(mg_device_of(statistics), MG_F32, MG_SHAPE(ranks, 2, rows));
    all = mg_comm_run(group, MG_ALL_GATHER, all, statistics, 0);
    mg_tensor *lse = mg_narrow(all, 1, 0, 1), *top = mg_reduce(MG_MAX, lse, 0);
    mg_tensor *sum = mg_reduce(MG_SUM, MG_MAP(MG_EXP, MG_T(MG_MAP(MG_SUB, MG_T(lse), MG_T(top)))), 0);
    mg_tensor *both[] = {MG_MAP(MG_ADD, MG_T(top), MG_T(MG_MAP(MG_LOG, MG_T(sum)))),
                         mg_reduce(MG_SUM, mg_narrow(all, 1, 1, 1), 0)};
    return both[0] && both[1] ? mg_copy_into(statistics, mg_reshape(mg_concatenate(both, 2, 1), statistics->shape))
                              : -1;
}

/* Checks the labels of x's rows, and adds the labels and the log-sum-exps to what `op` saves. Returns an uninitialized
 * [2, rows] for the log-sum-exps and the target logits. */
static mg_tensor *begin_losses(mg_op *op, const mg_tensor *x, int64_t cols, mg_tensor *labels) {
    const mg_vocab_range vocab = ((const loss_attrs *)op->attrs)->vocab;
    if (mg_expect(op->name, "the tensor of labels", labels, mg_row_shape(x), labels) < 0)
        return NULL;
    if (vocab.count < !vocab.group || vocab.count > cols)
        return mg_fail(MG_EVALUE, "%s: a vocabulary of %" PRId64 ", but %" PRId64 " logits", op->name, vocab.count,
                       cols);
    mg_tensor *statistics = mg_empty(mg_device_of(x), MG_F32, MG_SHAPE(2, mg_numel(labels)));
    op->saved[LABELS] = mg_to_device(mg_local_indices(labels, vocab.first, vocab.count), mg_device_of(x));
    op->saved[LSE] = mg_flat_view(statistics, 0, labels->shape);
    return op->saved[LABELS] && op->saved[LSE] ? statistics : NULL;
}

static int run_loss_forward(mg_tensor *const *saved, const loss_attrs *attrs, const mg_tensor *logits, int64_t first,
                            bool with_gradient) {
    if (!logits)
        return -1;
    mg_loss_args args = arguments(logits, saved, first, attrs);
    args.target_logit = args.lse + mg_numel(saved[LSE]);
    args.with_gradient = with_gradient;
    return args.rows ? mg_kernels_of(logits)->loss_forward(&args) : 0;
}

static mg_tensor *end_losses(const mg_op *op, mg_tensor *statistics) {
    const mg_group *group = ((const loss_attrs *)op->attrs)->vocab.group;
    mg_tensor *lse = op->saved[LSE], *target_logit = mg_flat_view(statistics, mg_numel(lse), lse->shape);
    if (!target_logit || (group && combine_vocab_shards(statistics, group) < 0))
        return NULL;
    return mg_record(MG_MAP(MG_SUB, MG_T(lse), MG_T(target_logit)), op);
}

static int cross_entropy_backward(mg_node *n) {
    return mg_accumulate_grad(n, 0, logits_to_gradient(n, mg_writable(n->saved[LOGITS]), 0));
}

mg_tensor *mg_cross_entropy(mg_tensor *logits, mg_tensor *labels, mg_vocab_range vocab) {
    const loss_attrs attrs = {vocab, 1};
    mg_op op = {"cross_entropy", cross_entropy_backward, {logits}, {logits}, MG_ATTRS(attrs)};
    if (!labels || mg_expect_float(op.name, "the logits", logits) < 0)
        return NULL;
    mg_tensor *statistics = begin_losses(&op, logits, mg_cols(logits), labels);
    return !statistics || run_loss_forward(op.saved, &attrs, logits, 0, false) < 0 ? NULL : end_losses(&op, statistics);
}

/* Each chunk reads and writes the weight's full gradient, so a chunk smaller than that would save little memory and
 * cost much time. A chunk is a multiple of every device's GEMM tile. */
static int64_t chunk_rows(const mg_tensor *x) {
    enum { MAX_CHUNKS = 8, MIN_ROWS = 512, TILE = 256 };
    const int64_t rows = mg_rows(x), chunks = mg_min(rows / mg_max(2 * mg_cols(x), MIN_ROWS), MAX_CHUNKS);
    return chunks > 1 ? mg_round_up(mg_ceil_div(rows, chunks), TILE) : mg_max(rows, 1);
}

static mg_tensor *rows_of(const mg_tensor *t, int64_t first, int64_t max_rows) {
    return t ? mg_flat_view(t, first * mg_cols(t), MG_SHAPE(mg_min(max_rows, mg_rows(t) - first), mg_cols(t))) : NULL;
}

/* Computes the logits of the chunk x, into the saved logits if there are any. */
static mg_tensor *compute_logits(mg_tensor *const *saved, mg_tensor *x, int64_t first) {
    if (!x || !saved[LOGITS])
        return mg_linear_forward("head", x, saved[WEIGHT]);
    mg_tensor *logits = rows_of(saved[LOGITS], first, mg_rows(x));
    return mg_gemm(logits, (mg_gemm_operands){x, saved[WEIGHT], .trans_b = true, .alpha = 1}) < 0 ? NULL : logits;
}

static mg_tensor *apply_loss_weights(const mg_node *n, mg_tensor *out, const mg_tensor *in, int64_t first) {
    if (!out || !mg_numel(out))
        return out;
    const mg_scale_rows_args args = {in->dtype,
                                     mg_rows(in),
                                     mg_cols(in),
                                     mg_data(in),
                                     mg_data(out),
                                     mg_data_at(n->grad[0], first),
                                     mg_data_at(n->saved[LSE], first)};
    return mg_kernels_of(in)->scale_rows(&args) < 0 ? NULL : out;
}

/* x and dx are the chunk's rows. dx may be NULL, or x itself. */
static int chunk_backward(mg_node *n, mg_tensor *x, mg_tensor *dx, int64_t first) {
    const loss_attrs *attrs = n->attrs;
    mg_tensor *saved_logits = n->saved[LOGITS];
    mg_tensor *grad = saved_logits ? rows_of(saved_logits, first, mg_rows(x)) : compute_logits(n->saved, x, first);
    if (!attrs->defers_weights)
        grad = logits_to_gradient(n, grad, first);
    else if (!saved_logits && run_loss_forward(n->saved, attrs, grad, first, true) < 0)
        return -1;
    if (attrs->defers_weights && mg_needs_input_grad(n, 1))
        x = apply_loss_weights(n, dx ? dx : mg_empty_like(x), x, first);
    if (!grad || !x || mg_linear_wgrad(n, grad, x, attrs->weight_grad_scale) < 0 ||
        (dx && mg_gemm(dx, (mg_gemm_operands){grad, n->saved[WEIGHT], .alpha = 1}) < 0))
        return -1;
    return dx && attrs->defers_weights && !apply_loss_weights(n, dx, dx, first) ? -1 : 0;
}

/* A step's memory peaks here, so x's gradient overwrites x if it can. */
static int head_loss_backward(mg_node *n) {
    mg_tensor *x = n->saved[X], *dx = !mg_needs_input_grad(n, 0) ? NULL : mg_is_unique(x) ? x : mg_empty_like(x);
    int status = mg_needs_input_grad(n, 0) && !dx ? -1 : 0;
    for (int64_t first = 0, rows = chunk_rows(x); status == 0 && first < mg_max(mg_rows(x), 1); first += rows) {
        const mg_scope scope = mg_open_scope();
        mg_tensor *x_rows = rows_of(x, first, rows), *dx_rows = rows_of(dx, first, rows);
        status = !x_rows || (dx && !dx_rows) ? -1 : chunk_backward(n, x_rows, dx_rows, first);
        mg_close_scope(scope);
    }
    return status == 0 && dx ? mg_accumulate_grad(n, 0, dx) : status;
}

mg_tensor *mg_lm_head_loss(mg_tensor *x, mg_lm_head head, mg_tensor *labels, mg_vocab_range vocab) {
    if (!x || mg_check_softcap("head", head.softcap) < 0)
        return NULL;
    const bool defers_weights = x->dtype == MG_BF16 && !vocab.group && mg_kernels_of(x)->has_fusions;
    const loss_attrs attrs = {vocab, head.weight_grad_scale, defers_weights, head.softcap};
    mg_op op = {"head", head_loss_backward, {x, head.weight}, {[X] = x, [WEIGHT] = head.weight}, MG_ATTRS(attrs)};
    if (!labels || mg_check_linear(op.name, x, (mg_linear_params){head.weight}) < 0)
        return NULL;
    mg_tensor *statistics = begin_losses(&op, x, mg_rows(head.weight), labels);
    if (statistics && !head.recomputes && mg_any_requires_grad(op.in, 2) &&
        !(op.saved[LOGITS] = mg_empty(mg_device_of(x), x->dtype, mg_with_cols(x, mg_rows(head.weight)))))
        return NULL;
    int status = statistics ? 0 : -1;
    for (int64_t first = 0, rows = chunk_rows(x); status == 0 && first < mg_max(mg_rows(x), 1); first += rows) {
        const mg_scope scope = mg_open_scope();
        status = run_loss_forward(op.saved, &attrs, compute_logits(op.saved, rows_of(x, first, rows), first), first,
                                  attrs.defers_weights && op.saved[LOGITS]);
        mg_close_scope(scope);
    }
    return status < 0 ? NULL : end_losses(&op, statistics);
}
