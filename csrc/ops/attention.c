/* Attention over the batch's key runs. Saves its input, its output and one number a query and head: never a score. */
#include "attention.h"

enum { QKV, OUT, LSE, RANGES, HOST_RANGES, COORDS, ROTARY_TABLE, POSITIONS };

typedef struct {
    mg_head_layout heads;
    mg_dropout dropout;
    int rotary_axes;
    bool interleaved;
} attention_attrs;

int mg_check_heads(mg_head_layout heads) {
    if (mg_min(mg_min(heads.groups, heads.heads_per_group), heads.head_size) < 1 ||
        mg_max(mg_max(heads.groups, heads.heads_per_group), heads.head_size) > MG_MAX_HEAD_SIZE)
        return mg_refuse(MG_EVALUE, "attention: %d groups of %d heads of size %d; each number must be from 1 to %d",
                         heads.groups, heads.heads_per_group, heads.head_size, MG_MAX_HEAD_SIZE);
    return 0;
}

static mg_attention_args arguments(attention_attrs attrs, mg_tensor *const *t) {
    const mg_head_layout heads = attrs.heads;
    const int tokens = (int)mg_rows(t[QKV]);
    return (mg_attention_args){
        t[QKV]->dtype,
        tokens,
        tokens,
        heads.groups,
        heads.heads_per_group,
        heads.head_size,
        heads.first_head,
        .scale = (float)(1 / sqrt(heads.head_size)),
        .ranges = mg_key_ranges_of(t[RANGES]),
        .host_ranges = mg_key_ranges_of(t[HOST_RANGES]),
        .dropout = attrs.dropout,
        .q = mg_qkv_view(t[QKV], heads, 0),
        .k = mg_qkv_view(t[QKV], heads, heads.heads_per_group),
        .v = mg_qkv_view(t[QKV], heads, heads.heads_per_group + 1),
        .out = mg_data(t[OUT]),
        .lse = mg_data(t[LSE]),
    };
}

static int attention_backward(mg_node *n) {
    const attention_attrs attrs = *(attention_attrs *)n->attrs;
    mg_attention_args args = arguments(attrs, n->saved);
    mg_tensor *grad = mg_empty_like(n->saved[QKV]);
    if (!grad)
        return -1;
    args.d_out = mg_data(n->grad[0]);
    args.dq = mg_qkv_view(grad, attrs.heads, 0);
    args.dk = mg_qkv_view(grad, attrs.heads, attrs.heads.heads_per_group);
    args.dv = mg_qkv_view(grad, attrs.heads, attrs.heads.heads_per_group + 1);
    args.rotary_axes = attrs.rotary_axes;
    for (int axis = 0; axis < attrs.rotary_axes; axis++) {
        args.rotary[axis] =
            mg_rotary_args_of(grad, attrs.heads, n->saved[ROTARY_TABLE], n->saved[POSITIONS], axis, attrs.interleaved);
        args.rotary[axis].inverse = true;
    }
    return args.queries && mg_kernels_of(grad)->attention_backward(&args) < 0 ? -1 : mg_accumulate_grad(n, 0, grad);
}

static mg_tensor *new_results(const mg_tensor *qkv, mg_head_layout heads, mg_tensor **lse) {
    const int64_t count = (int64_t)heads.groups * heads.heads_per_group;
    *lse = mg_empty(mg_device_of(qkv), MG_F32, MG_SHAPE(count, mg_rows(qkv)));
    return *lse ? mg_empty(mg_device_of(qkv), qkv->dtype, MG_SHAPE(mg_rows(qkv), count * heads.head_size)) : NULL;
}

mg_tensor *mg_rotary_attention(mg_tensor *qkv, mg_head_layout heads, mg_rotary *rotary, const mg_batch *batch,
                               mg_dropout_state dropout) {
    if (mg_expect_tokens("attention", qkv, batch, mg_qkv_width(heads)) < 0 ||
        mg_check_dropout("attention", dropout, qkv) < 0)
        return NULL;
    mg_tensor *rotated = rotary ? mg_apply_rotary(qkv, heads, rotary, batch) : qkv;
    mg_tensor *lse, *out = rotated ? new_results(qkv, heads, &lse) : NULL;
    if (!out)
        return NULL;
    const attention_attrs attrs = {heads, mg_dropout_of(dropout), rotary ? rotary->axes : 0,
                                   rotary && rotary->interleaved};
    const mg_op op = {"attention",
                      attention_backward,
                      {qkv},
                      {rotated, out, lse, batch->ranges, batch->host_ranges, dropout.coords,
                       rotary ? rotary->table : NULL, rotary ? batch->positions : NULL},
                      MG_ATTRS(attrs)};
    const mg_attention_args args = arguments(attrs, op.saved);
    return args.queries && mg_kernels_of(qkv)->attention_forward(&args) < 0 ? NULL : mg_record(out, &op);
}

mg_tensor *mg_attention(mg_tensor *qkv, mg_head_layout heads, const mg_batch *batch, mg_dropout_state dropout) {
    return mg_rotary_attention(qkv, heads, NULL, batch, dropout);
}

static int check_cache_ranges(const mg_tensor *runs, int64_t tokens, int64_t slots) {
    if (runs->dtype != MG_I32 || mg_device_of(runs) != &mg_cpu || !mg_same_shape(runs->shape, MG_SHAPE(2, tokens)))
        return mg_refuse(MG_EVALUE, "attention: the runs are %s %s, expected int32 %s on the host",
                         mg_dtype_name(runs->dtype), mg_shape_str(runs->shape).text,
                         mg_shape_str(MG_SHAPE(2, tokens)).text);
    const int32_t *lo = mg_data(runs), *hi = lo + tokens;
    for (int64_t t = 0; t < tokens; t++)
        if (lo[t] < (t ? lo[t - 1] : 0) || hi[t] <= lo[t] || hi[t] > slots || (t && hi[t] < hi[t - 1]))
            return mg_refuse(MG_EVALUE,
                             "attention: query %d sees slots [%d, %d) of %d; a run must hold some of them, and neither "
                             "of its ends may move back",
                             (int)t, lo[t], hi[t], (int)slots);
    return 0;
}

int mg_check_cache(const mg_tensor *qkv, mg_head_layout heads, const mg_tensor *cache, const mg_tensor *runs) {
    if (!cache || !runs || mg_expect_float("attention", "the input", qkv) < 0 || mg_check_heads(heads) < 0)
        return -1;
    const int64_t tokens = mg_rows(qkv), size = heads.head_size;
    const int64_t slots = mg_min(mg_numel(cache) / (2 * size * heads.groups), 1 << 30);
    if (mg_expect("attention", "the input", qkv, MG_SHAPE(tokens, mg_qkv_width(heads)), qkv) < 0 ||
        mg_expect("attention", "the cache", cache, MG_SHAPE(slots, heads.groups, 2, size), qkv) < 0)
        return -1;
    return check_cache_ranges(runs, tokens, slots);
}

mg_tensor *mg_attend_cache(mg_tensor *qkv, mg_head_layout heads, mg_tensor *cache, mg_tensor *runs,
                           mg_tensor *device_ranges) {
    const int64_t size = heads.head_size;
    mg_tensor *lse, *out = new_results(qkv, heads, &lse);
    if (!out || !device_ranges)
        return NULL;
    mg_attention_args args =
        arguments((attention_attrs){heads}, (mg_tensor *[]){qkv, out, lse, device_ranges, runs, NULL});
    args.keys = (int)cache->shape.dim[0];
    args.k = (mg_head_view){mg_data(cache), 2 * size * heads.groups, 2 * size, size};
    args.v = args.k;
    args.v.data = mg_data_at(cache, size);
    return args.queries && mg_kernels_of(qkv)->attention_forward(&args) < 0 ? NULL : out;
}

mg_tensor *mg_attention_with_kv_cache(mg_tensor *qkv, mg_head_layout heads, const mg_batch *batch, mg_tensor *cache) {
    if (!cache || mg_expect_tokens("attention", qkv, batch, mg_qkv_width(heads)) < 0)
        return NULL;
    if (mg_any_requires_grad(&qkv, 1))
        return mg_fail(MG_ESTATE, "attention: no gradient flows through a cache; decode under no_grad");
    if (!batch->cache_ranges)
        return mg_fail(MG_ESTATE, "attention: the layer has a cache, but the batch has no place in it");
    if (mg_check_cache(qkv, heads, cache, batch->host_cache_ranges) < 0)
        return NULL;
    const mg_append_kv_args args = {qkv->dtype,
                                    batch->tokens,
                                    heads.groups,
                                    heads.head_size,
                                    mg_qkv_view(qkv, heads, heads.heads_per_group),
                                    mg_key_ranges_of(batch->cache_ranges).hi,
                                    mg_data(cache)};
    if (batch->tokens && mg_kernels_of(qkv)->append_kv(&args) < 0)
        return NULL;
    if (batch->attends_to_cache)
        return mg_attend_cache(qkv, heads, cache, batch->host_cache_ranges, batch->cache_ranges);
    return mg_attention(qkv, heads, batch, mg_batch_dropout(batch, 0, 0));
}
