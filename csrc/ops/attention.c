/* Flash attention under the batch's mask. It saves its inputs, its output and the log-sum-exp of each query and head,
 * and never the scores. */
#include "attention.h"

#include <inttypes.h>

#include "context_attention.h"

enum { MAX_SLOTS = 1 << 30 };

/* The saved tensors, after those of MG_Q, MG_K and MG_V. */
enum { OUT = MG_V + 1, LSE, RANGES, HOST_RANGES, COORDS, ROTARY_TABLE, POSITIONS };

typedef struct {
    mg_attention_inputs inputs; /* its tensors are not retained: the backward pass reads the saved ones */
    mg_dropout dropout;
    int rotary_axes;
    bool interleaved;
} attention_attrs;

/* ---- Checking and describing the inputs ---- */

static float default_scale(int qk_size) { return (float)(1 / sqrt(qk_size)); }

int mg_check_head_sizes(int64_t groups, int64_t heads_per_group, int64_t size) {
    if (mg_min(mg_min(groups, heads_per_group), size) < 1 ||
        mg_max(mg_max(groups, heads_per_group), size) > MG_MAX_HEAD_SIZE)
        return mg_refuse(MG_EVALUE,
                         "attention: %" PRId64 " groups of %" PRId64 " heads of size %" PRId64
                         "; each number must be from 1 to %d",
                         groups, heads_per_group, size, MG_MAX_HEAD_SIZE);
    return 0;
}

int mg_check_heads(mg_head_layout heads) {
    return mg_check_head_sizes(heads.groups, heads.heads_per_group, heads.head_size);
}

/* All of a tensor [tokens, heads, size]. */
static mg_tensor_heads all_heads(mg_tensor *t, int64_t heads_per_group) {
    const int64_t size = mg_cols(t);
    return (mg_tensor_heads){t, 0, t->shape.dim[1] * size, heads_per_group * size, size};
}

/* The heads from number `first` on in each group, of a tensor [tokens, groups, heads_per_group, size]. */
static mg_tensor_heads heads_from(mg_tensor *t, int64_t groups, int64_t heads_per_group, int64_t size, int first) {
    return (mg_tensor_heads){t, first * size, groups * heads_per_group * size, heads_per_group * size, size};
}

static int expect_three_axes(const char *name, const mg_tensor *t) {
    if (mg_expect_float("attention", name, t) < 0)
        return -1;
    if (t->shape.ndim != 3)
        return mg_refuse(MG_EVALUE, "attention: %s has shape %s, expected [tokens, heads, head size]", name,
                         mg_shape_str(t->shape).text);
    return 0;
}

int mg_separate_qkv(mg_attention_inputs *inputs, mg_tensor *q, mg_tensor *k, mg_tensor *v, const mg_batch *batch) {
    if (!batch || expect_three_axes("q", q) < 0 || expect_three_axes("k", k) < 0 || expect_three_axes("v", v) < 0)
        return -1;
    const int64_t heads = q->shape.dim[1], groups = k->shape.dim[1], qk_size = mg_cols(q), v_size = mg_cols(v);
    if (q->shape.dim[0] != batch->tokens)
        return mg_refuse(MG_EVALUE, "attention: q has shape %s, but the batch has %" PRId64 " tokens",
                         mg_shape_str(q->shape).text, batch->tokens);
    if (mg_expect("attention", "k", k, MG_SHAPE(batch->tokens, groups, qk_size), q) < 0 ||
        mg_expect("attention", "v", v, MG_SHAPE(batch->tokens, groups, v_size), q) < 0)
        return -1;
    if (!groups || heads % groups)
        return mg_refuse(MG_EVALUE, "attention: q has %" PRId64 " heads, expected a multiple of k's %" PRId64, heads,
                         groups);
    const int64_t per_group = heads / groups;
    if (mg_check_head_sizes(groups, per_group, qk_size) < 0 || mg_check_head_sizes(groups, per_group, v_size) < 0)
        return -1;
    *inputs = (mg_attention_inputs){
        .qkv = {all_heads(q, per_group), all_heads(k, 1), all_heads(v, 1)},
        .groups = (int)groups,
        .heads_per_group = (int)per_group,
        .qk_size = (int)qk_size,
        .v_size = (int)v_size,
        .scale = default_scale((int)qk_size),
    };
    return 0;
}

static mg_attention_inputs fused_qkv(mg_tensor *qkv, mg_head_layout heads) {
    const int groups = heads.groups, queries = heads.heads_per_group, size = heads.head_size;
    return (mg_attention_inputs){
        .qkv = {heads_from(qkv, groups, queries + 2, size, 0), heads_from(qkv, groups, queries + 2, size, queries),
                heads_from(qkv, groups, queries + 2, size, queries + 1)},
        .groups = groups,
        .heads_per_group = queries,
        .qk_size = size,
        .v_size = size,
        .first_head = heads.first_head,
        .scale = heads.scale != 0 ? heads.scale : default_scale(size),
        .softcap = heads.softcap,
    };
}

int64_t mg_cache_slots(const mg_tensor *cache) {
    return cache->shape.ndim ? mg_min(cache->shape.dim[0], MAX_SLOTS) : 0;
}

int mg_separate_kv_cache(mg_kv_cache *cache, mg_tensor *k, mg_tensor *v, const mg_attention_inputs *inputs) {
    const mg_tensor *q = inputs->qkv[MG_Q].tensor;
    if (!k ||
        mg_expect("attention", "the key cache", k, MG_SHAPE(mg_cache_slots(k), inputs->groups, inputs->qk_size), q) <
            0 ||
        mg_expect("attention", "the value cache", v, MG_SHAPE(mg_cache_slots(k), inputs->groups, inputs->v_size), q) <
            0)
        return -1;
    *cache = (mg_kv_cache){all_heads(k, 1), all_heads(v, 1)};
    return 0;
}

/* ---- Forward and backward ---- */

/* Which of q, k and v brings the tensor that view i lies in. */
static int owner(const mg_attention_inputs *inputs, int i) {
    while (i > MG_Q && inputs->qkv[i].offset)
        i--;
    return i;
}

mg_head_view mg_head_view_of(mg_tensor_heads heads, const mg_tensor *t) {
    return (mg_head_view){mg_data_at(t, heads.offset), heads.token, heads.group, heads.head};
}

mg_attention_args mg_attention_args_of(const mg_attention_inputs *in, const mg_tensor *out, const mg_tensor *lse,
                                       const mg_tensor *ranges, const mg_tensor *host_ranges) {
    return (mg_attention_args){
        .dtype = out->dtype,
        .queries = (int)mg_rows(out),
        .keys = (int)in->qkv[MG_K].tensor->shape.dim[0],
        .groups = in->groups,
        .heads_per_group = in->heads_per_group,
        .qk_size = in->qk_size,
        .v_size = in->v_size,
        .first_head = in->first_head,
        .scale = in->scale,
        .ranges = mg_key_ranges_of(ranges),
        .host_ranges = mg_key_ranges_of(host_ranges),
        .q = mg_head_view_of(in->qkv[MG_Q], in->qkv[MG_Q].tensor),
        .k = mg_head_view_of(in->qkv[MG_K], in->qkv[MG_K].tensor),
        .v = mg_head_view_of(in->qkv[MG_V], in->qkv[MG_V].tensor),
        .out = mg_data(out),
        .lse = mg_data(lse),
        .softcap = in->softcap,
    };
}

static int attention_backward(mg_node *n) {
    const attention_attrs *attrs = n->attrs;
    mg_attention_inputs in = attrs->inputs;
    mg_tensor *grads[3] = {0};
    for (int i = MG_Q; i <= MG_V; i++) {
        in.qkv[i].tensor = n->saved[owner(&in, i)];
        grads[i] = owner(&in, i) == i ? mg_empty_like(n->saved[i]) : grads[owner(&in, i)];
        if (!grads[i])
            return -1;
    }
    mg_attention_args args =
        mg_attention_args_of(&in, n->saved[OUT], n->saved[LSE], n->saved[RANGES], n->saved[HOST_RANGES]);
    args.dropout = attrs->dropout;
    args.d_out = mg_data(n->grad[0]);
    args.dq = mg_head_view_of(in.qkv[MG_Q], grads[MG_Q]);
    args.dk = mg_head_view_of(in.qkv[MG_K], grads[MG_K]);
    args.dv = mg_head_view_of(in.qkv[MG_V], grads[MG_V]);
    args.rotary_axes = attrs->rotary_axes;
    const mg_head_layout heads = {in.groups, in.heads_per_group, in.qk_size};
    const mg_rotation rotation = {n->saved[ROTARY_TABLE], n->saved[POSITIONS], attrs->rotary_axes, attrs->interleaved,
                                  .inverse = true};
    for (int axis = 0; axis < rotation.axes; axis++)
        args.rotary[axis] = mg_rotary_args_of(grads[MG_Q], heads, rotation, axis);
    if (mg_run_attention(&args, true, &in.exchange, n->saved[RANGES], n->saved[HOST_RANGES]) < 0)
        return -1;
    for (int i = MG_Q; i <= MG_V; i++)
        if (owner(&in, i) == i && mg_accumulate_grad(n, i, grads[i]) < 0)
            return -1;
    return 0;
}

mg_tensor *mg_attention_forward(const mg_attention_inputs *in, const mg_tensor *ranges, const mg_tensor *host_ranges,
                                mg_dropout_state dropout, mg_tensor **lse) {
    const mg_tensor *q = in->qkv[MG_Q].tensor;
    const int64_t tokens = q->shape.dim[0], heads = (int64_t)in->groups * in->heads_per_group;
    if (!isfinite(in->scale))
        return mg_fail(MG_EVALUE, "attention: the scale is %g in float32, expected a finite number", in->scale);
    if (mg_check_softcap("attention", in->softcap) < 0)
        return NULL;
    *lse = mg_empty(mg_device_of(q), MG_F32, MG_SHAPE(heads, tokens));
    mg_tensor *out = *lse ? mg_empty(mg_device_of(q), q->dtype, MG_SHAPE(tokens, heads * in->v_size)) : NULL;
    if (!out || mg_check_dropout("attention", dropout, out) < 0)
        return NULL;
    mg_attention_args args = mg_attention_args_of(in, out, *lse, ranges, host_ranges);
    args.dropout = mg_dropout_of(dropout);
    return mg_run_attention(&args, false, &in->exchange, ranges, host_ranges) < 0 ? NULL : out;
}

/* With `rotary`, the inputs are views of a fused projection after RoPE, and the gradient goes to `unrotated`. */
static mg_tensor *attention(const mg_attention_inputs *in, const mg_batch *batch, mg_dropout_state dropout,
                            const mg_rotary *rotary, mg_tensor *unrotated) {
    attention_attrs attrs = {*in};
    attrs.inputs.exchange = batch->exchange;
    mg_tensor *lse = NULL, *out = mg_attention_forward(&attrs.inputs, batch->ranges, batch->host_ranges, dropout, &lse);
    if (!out)
        return NULL;
    attrs.dropout = mg_dropout_of(dropout);
    mg_op op = {"attention", attention_backward,
                .saved = {[OUT] = out, lse, batch->ranges, batch->host_ranges, dropout.coords}, MG_ATTRS(attrs)};
    for (int i = MG_Q; i <= MG_V; i++)
        if (owner(in, i) == i)
            op.in[i] = op.saved[i] = in->qkv[i].tensor;
    if (rotary) {
        attrs.rotary_axes = rotary->axes;
        attrs.interleaved = rotary->interleaved;
        op.in[MG_Q] = unrotated;
        op.saved[ROTARY_TABLE] = rotary->table;
        op.saved[POSITIONS] = batch->positions;
    }
    return mg_record(out, &op);
}

mg_tensor *mg_attention(const mg_attention_inputs *inputs, const mg_batch *batch, mg_dropout_state dropout) {
    return attention(inputs, batch, dropout, NULL, NULL);
}

mg_tensor *mg_fused_qkv_attention(mg_tensor *qkv, mg_head_layout heads, mg_rotary *rotary, const mg_batch *batch,
                                  mg_dropout_state dropout) {
    if (mg_expect_tokens("attention", qkv, batch, mg_qkv_width(heads)) < 0)
        return NULL;
    const mg_attention_inputs inputs = fused_qkv(rotary ? mg_apply_rotary(qkv, heads, rotary, batch) : qkv, heads);
    return inputs.qkv[MG_Q].tensor ? attention(&inputs, batch, dropout, rotary, qkv) : NULL;
}

/* ---- The KV cache ---- */

static int check_cache_ranges(const mg_tensor *ranges, int64_t tokens, int64_t slots) {
    if (!ranges)
        return mg_refuse(MG_ESTATE, "attention: there is a KV cache, but the batch has no slots in it");
    if (!mg_same_shape(ranges->shape, MG_SHAPE(2, tokens)))
        return mg_refuse(MG_EVALUE, "attention: the batch's cache ranges have shape %s, expected %s",
                         mg_shape_str(ranges->shape).text, mg_shape_str(MG_SHAPE(2, tokens)).text);
    const int32_t *lo = mg_data(ranges), *hi = lo + tokens;
    for (int64_t t = 0; t < tokens; t++)
        if (lo[t] < (t ? lo[t - 1] : 0) || hi[t] <= lo[t] || hi[t] > slots || (t && hi[t] < hi[t - 1]))
            return mg_refuse(MG_EVALUE,
                             "attention: query %d sees slots [%d, %d) of %d; a range must be inside the KV cache and "
                             "not empty, and neither of its ends may be below the previous query's",
                             (int)t, lo[t], hi[t], (int)slots);
    return 0;
}

int mg_check_no_cache_gradient(mg_tensor *const *inputs, int count) {
    if (mg_any_requires_grad(inputs, count))
        return mg_refuse(MG_ESTATE, "attention: no gradient flows through a KV cache; decode under no_grad");
    return 0;
}

int mg_append_to_cache(const mg_attention_inputs *inputs, const mg_batch *batch, mg_kv_cache cache) {
    const mg_tensor_heads k = inputs->qkv[MG_K], v = inputs->qkv[MG_V];
    if (check_cache_ranges(batch->host_cache_ranges, batch->tokens, mg_cache_slots(cache.k.tensor)) < 0)
        return -1;
    if (mg_device_of(k.tensor) != mg_device_of(batch->cache_ranges))
        return mg_refuse(MG_EVALUE, "attention: the input is on %s, but the batch is for %s",
                         mg_device_of(k.tensor)->name, mg_device_of(batch->cache_ranges)->name);
    const mg_append_kv_args append = {
        .dtype = k.tensor->dtype,
        .tokens = batch->tokens,
        .groups = inputs->groups,
        .qk_size = inputs->qk_size,
        .v_size = inputs->v_size,
        .k = mg_head_view_of(k, k.tensor),
        .v = mg_head_view_of(v, v.tensor),
        .k_cache = mg_head_view_of(cache.k, cache.k.tensor),
        .v_cache = mg_head_view_of(cache.v, cache.v.tensor),
        .end = mg_key_ranges_of(batch->cache_ranges).hi,
    };
    return batch->tokens ? mg_kernels_of(k.tensor)->append_kv(&append) : 0;
}

mg_tensor *mg_attention_with_kv_cache(const mg_attention_inputs *inputs, const mg_batch *batch, mg_kv_cache cache) {
    mg_tensor *const tensors[] = {inputs->qkv[MG_Q].tensor, inputs->qkv[MG_K].tensor, inputs->qkv[MG_V].tensor};
    if (mg_check_no_cache_gradient(tensors, 3) < 0 || mg_append_to_cache(inputs, batch, cache) < 0)
        return NULL;
    if (!batch->attends_to_cache)
        return mg_attention(inputs, batch, mg_batch_dropout(batch, 0, 0));
    mg_attention_inputs cached = *inputs;
    cached.qkv[MG_K] = cache.k;
    cached.qkv[MG_V] = cache.v;
    mg_tensor *lse = NULL;
    return mg_attention_forward(&cached, batch->cache_ranges, batch->host_cache_ranges, mg_batch_dropout(batch, 0, 0),
                                &lse);
}

mg_tensor *mg_fused_qkv_attention_with_kv_cache(mg_tensor *qkv, mg_head_layout heads, mg_rotary *rotary,
                                                const mg_batch *batch, mg_tensor *cache) {
    const int groups = heads.groups, size = heads.head_size;
    if (!cache || mg_expect_tokens("attention", qkv, batch, mg_qkv_width(heads)) < 0 ||
        mg_expect("attention", "the KV cache", cache, MG_SHAPE(mg_cache_slots(cache), groups, 2, size), qkv) < 0)
        return NULL;
    /* RoPE would detach a qkv that requires a gradient, which must be refused instead. */
    if (rotary && !mg_any_requires_grad(&qkv, 1))
        qkv = mg_apply_rotary(qkv, heads, rotary, batch);
    const mg_attention_inputs inputs = fused_qkv(qkv, heads);
    const mg_kv_cache views = {heads_from(cache, groups, 2, size, 0), heads_from(cache, groups, 2, size, 1)};
    return qkv ? mg_attention_with_kv_cache(&inputs, batch, views) : NULL;
}
