#include "router.h"

#include <inttypes.h>

/* ---- Logits ---- */

static int logits_backward(mg_node *n) {
    mg_hold(&n->grad[0], mg_as_dtype(n->grad[0], n->saved[1]->dtype));
    mg_tensor *x = NULL;
    if (!n->grad[0] || (mg_needs_input_grad(n, 0) && mg_accumulate_grad(n, 0, mg_linear_dgrad(n)) < 0) ||
        (mg_wgrad_needs_input(n) && !(x = mg_linear_input(n))))
        return -1;
    return mg_linear_wgrad(n, n->grad[0], x, 1);
}

/* The GEMM stores its fp32 accumulator. Only a skinny GEMM of one dtype is batch-invariant, as decoding needs, so the
 * operands of one are converted first. */
mg_tensor *mg_router_logits(mg_tensor *x, mg_tensor *weight, mg_tensor *bias) {
    if (mg_check_linear("router", x, (mg_linear_params){weight, bias}) < 0)
        return NULL;
    const mg_dtype dtype = mg_rows(x) <= MG_SKINNY_GEMM_ROWS ? MG_F32 : x->dtype;
    mg_tensor *logits = mg_empty(mg_device_of(x), MG_F32, mg_with_cols(x, mg_rows(weight)));
    const mg_gemm_operands operands = {mg_as_dtype(x, dtype), mg_as_dtype(weight, dtype), .trans_b = true, .alpha = 1};
    if (mg_gemm(logits, operands) < 0 || (bias && mg_add_into(logits, mg_detach(bias)) < 0))
        return NULL;
    const mg_linear_state state = {0};
    mg_op op = {"router", logits_backward, {x, weight, bias}, {x, weight}, MG_ATTRS(state)};
    const mg_tensor *cached = mg_save_norm_input(&op);
    return mg_record_linear(logits, &op, cached);
}

static int check_logits(const mg_tensor *logits, mg_score_function score, int topk) {
    if (!logits)
        return -1;
    if (logits->dtype != MG_F32 || logits->shape.ndim != 2)
        return mg_refuse(MG_EVALUE, "router: the logits are %s %s, expected float32 [tokens, experts]",
                         mg_dtype_name(logits->dtype), mg_shape_str(logits->shape).text);
    if (score > MG_SCORE_SQRTSOFTPLUS)
        return mg_refuse(MG_EVALUE, "router: there is no score function %u", score);
    if (topk < 1 || topk > mg_cols(logits) || mg_cols(logits) > MG_MAX_ROUTER_EXPERTS)
        return mg_refuse(MG_EVALUE, "router: got top-%d of %" PRId64 " experts, expected 1 <= k <= experts <= %d", topk,
                         mg_cols(logits), MG_MAX_ROUTER_EXPERTS);
    if (mg_rows(logits) > INT32_MAX / topk)
        return mg_refuse(MG_EVALUE, "router: %" PRId64 " tokens times top-%d is 2^31 or more", mg_rows(logits), topk);
    return 0;
}

/* ---- Top-k ---- */

static int route_backward(mg_node *n) {
    mg_route_args args = *(mg_route_args *)n->attrs;
    mg_tensor *d_logits = mg_empty_like(n->saved[0]);
    args.logits = mg_data(n->saved[0]);
    args.chosen = mg_data(n->saved[1]);
    args.ids = mg_data(n->saved[2]);
    args.d_weights = mg_data(n->grad[0]);
    args.d_logits = mg_data(d_logits);
    if (!d_logits || (args.tokens && mg_kernels_of(d_logits)->route_backward(&args) < 0))
        return -1;
    return mg_accumulate_grad(n, 0, d_logits);
}

static int check_routing(const mg_routing *r, int experts) {
    if (r->capacity < 0)
        return mg_refuse(MG_EVALUE, "router: the capacity is %" PRId64 ", expected 0 or more", r->capacity);
    if (r->groups < 1 || experts % r->groups)
        return mg_refuse(MG_EVALUE, "router: %d experts do not divide into %d groups", experts, r->groups);
    const int size = experts / r->groups;
    if (r->group_topk < 1 || r->group_topk > r->groups || r->group_topk * size < r->topk)
        return mg_refuse(MG_EVALUE, "router: cannot take the top %d experts from %d of %d groups of %d", r->topk,
                         r->group_topk, r->groups, size);
    if (r->group_score_topk < 1 || r->group_score_topk > size)
        return mg_refuse(MG_EVALUE, "router: cannot score a group of %d by its best %d", size, r->group_score_topk);
    return 0;
}

mg_tensor *mg_route(mg_tensor *logits, mg_tensor *expert_bias, mg_routing routing, mg_tensor **ids) {
    if (check_logits(logits, routing.score, routing.topk) < 0 || check_routing(&routing, (int)mg_cols(logits)) < 0 ||
        (expert_bias && mg_expect("router", "the expert bias", expert_bias, MG_SHAPE(mg_cols(logits)), logits) < 0))
        return NULL;
    if (expert_bias && routing.score == MG_SCORE_SOFTMAX)
        return mg_fail(MG_EVALUE, "router: softmax scores take no expert bias");
    mg_tensor *weights = mg_empty(mg_device_of(logits), MG_F32, mg_with_cols(logits, routing.topk));
    mg_tensor *chosen = mg_empty(mg_device_of(logits), MG_I32, mg_with_cols(logits, routing.topk));
    *ids = routing.capacity ? mg_empty_like(chosen) : chosen;
    if (!weights || !chosen || !*ids)
        return NULL;
    const mg_route_args args = {routing,         mg_rows(logits),      (int)mg_cols(logits),
                                mg_data(logits), mg_data(expert_bias), mg_data(chosen),
                                mg_data(*ids),   mg_data(weights)};
    if (args.tokens && mg_kernels_of(logits)->route_forward(&args) < 0)
        return NULL;
    return mg_record(weights, &(mg_op){"route", route_backward, {logits}, {logits, chosen, *ids}, MG_ATTRS(args)});
}

/* ---- The terms of the losses ---- */

static int balance_backward(mg_node *n) {
    mg_balance_args args = *(mg_balance_args *)n->attrs;
    mg_tensor *d_logits = mg_empty_like(n->saved[0]);
    args.logits = mg_data(n->saved[0]);
    args.lse = mg_data(n->saved[1]);
    args.offsets = mg_data(n->saved[2]);
    args.d_sums = mg_data(n->grad[0]);
    args.d_lse = mg_data(n->grad[1]);
    args.d_logits = mg_data(d_logits);
    if (!d_logits || (args.tokens && mg_kernels_of(d_logits)->balance_backward(&args) < 0))
        return -1;
    return mg_accumulate_grad(n, 0, d_logits);
}

/* The first token of each sample of a batch with padding, and then the number of tokens. */
static mg_tensor *sample_offsets(const mg_batch *batch, mg_device *device) {
    mg_tensor *host = mg_empty(&mg_cpu, MG_I32, MG_SHAPE(batch->samples + 1));
    if (!host)
        return NULL;
    const int32_t *padded_index = mg_data(batch->unpad_index);
    int32_t *offsets = mg_data(host), token = 0;
    for (int64_t sample = 0; sample <= batch->samples; sample++) {
        while (token < batch->tokens && padded_index[token] < sample * batch->columns)
            token++;
        offsets[sample] = token;
    }
    return mg_to_device(host, device);
}

int mg_balance(mg_tensor *logits, const mg_batch *batch, mg_score_function score, int topk, mg_balance_terms *terms) {
    if (!batch || check_logits(logits, score, topk) < 0 ||
        mg_expect_tokens("router losses", logits, batch, mg_cols(logits)) < 0)
        return -1;
    mg_device *device = mg_device_of(logits);
    const mg_shape shape = MG_SHAPE(batch->samples, mg_cols(logits));
    mg_tensor *sums = mg_empty(device, MG_F32, shape), *counts = mg_empty(device, MG_F32, shape);
    mg_tensor *lse = mg_empty(device, MG_F32, MG_SHAPE(batch->tokens));
    mg_tensor *offsets = batch->unpad_index ? sample_offsets(batch, device) : NULL;
    if (!sums || !counts || !lse || (batch->unpad_index && !offsets))
        return -1;
    const mg_balance_args args = {score,
                                  (int)mg_cols(logits),
                                  topk,
                                  batch->tokens,
                                  batch->samples,
                                  batch->columns,
                                  mg_data(offsets),
                                  mg_data(logits),
                                  mg_data(sums),
                                  mg_data(counts),
                                  mg_data(lse)};
    if (args.tokens ? device->kernels->balance_forward(&args) < 0 : mg_fill(sums, 0) < 0 || mg_fill(counts, 0) < 0)
        return -1;
    *terms = (mg_balance_terms){sums, counts, lse};
    const mg_op op = {"router losses", balance_backward, {logits}, {logits, lse, offsets}, lse, MG_ATTRS(args)};
    return mg_record(sums, &op) ? 0 : -1;
}

/* ---- The load, and noise ---- */

int mg_add_expert_load(mg_tensor *counts, mg_tensor *ids) {
    if (!counts || !ids)
        return -1;
    const int64_t experts = mg_numel(counts) - 1;
    if (counts->dtype != MG_I64 || ids->dtype != MG_I32 || mg_device_of(counts) != mg_device_of(ids) || experts < 1 ||
        experts > MG_MAX_ROUTER_EXPERTS)
        return mg_refuse(MG_EVALUE, "expert load: expected int32 ids, and on their device 2 to %d int64 counts",
                         MG_MAX_ROUTER_EXPERTS + 1);
    counts->storage->version++;
    const mg_expert_load_args args = {mg_numel(ids), (int)experts, mg_data(ids), mg_data(counts)};
    return args.n ? mg_kernels_of(ids)->expert_load(&args) : 0;
}

mg_tensor *mg_token_noise(mg_dropout_state keys, int64_t cols, bool normal, float shift, float scale) {
    mg_tensor *out = mg_empty(mg_device_of(keys.coords), MG_F32, MG_SHAPE(mg_numel(keys.coords), cols));
    if (!out || !mg_numel(out))
        return out;
    const mg_token_noise_args args = {normal, shift, scale, mg_dropout_of(keys), mg_rows(out), cols, mg_data(out)};
    return mg_kernels_of(out)->token_noise(&args) < 0 ? NULL : out;
}
