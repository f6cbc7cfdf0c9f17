/* Attention over the batch's key runs. Saves its input, its output and one number a query and head: never a score. */
#include "fused.h"

enum { QKV, OUT, LSE, RUNS, HOST_RUNS, PLACE };

typedef struct {
    mg_head_layout heads;
    mg_dropout dropout;
} attention_attrs;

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
        .runs = mg_runs_of(t[RUNS]),
        .host_runs = mg_runs_of(t[HOST_RUNS]),
        .dropout = attrs.dropout,
        .q = mg_heads_from(t[QKV], heads, 0),
        .k = mg_heads_from(t[QKV], heads, heads.heads_per_group),
        .v = mg_heads_from(t[QKV], heads, heads.heads_per_group + 1),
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
    args.dq = mg_heads_from(grad, attrs.heads, 0);
    args.dk = mg_heads_from(grad, attrs.heads, attrs.heads.heads_per_group);
    args.dv = mg_heads_from(grad, attrs.heads, attrs.heads.heads_per_group + 1);
    return args.queries && mg_kernels_of(grad)->attention_backward(&args) < 0 ? -1 : mg_send(n, 0, grad);
}

mg_tensor *mg_attention(mg_tensor *qkv, mg_head_layout heads, const mg_batch *batch, mg_noise noise) {
    if (mg_expect_tokens("attention", qkv, batch, mg_qkv_width(heads)) < 0 ||
        mg_check_noise("attention", noise, qkv) < 0)
        return NULL;
    const int64_t count = (int64_t)heads.groups * heads.heads_per_group;
    mg_tensor *out = mg_empty(mg_device_of(qkv), qkv->dtype, MG_SHAPE(batch->tokens, count * heads.head_size));
    mg_tensor *lse = mg_empty(mg_device_of(qkv), MG_F32, MG_SHAPE(count, batch->tokens));
    if (!out || !lse)
        return NULL;
    const attention_attrs attrs = {heads, mg_dropout_of(noise)};
    const mg_op op = {"attention",
                      attention_backward,
                      {qkv},
                      {qkv, out, lse, batch->runs, batch->host_runs, noise.place},
                      MG_ATTRS(attrs)};
    const mg_attention_args args = arguments(attrs, op.saved);
    return args.queries && mg_kernels_of(qkv)->attention_forward(&args) < 0 ? NULL : mg_record(out, &op);
}
