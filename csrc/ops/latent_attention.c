/* Multi-latent attention. RoPE runs in place on the queries and once on the shared key, one kernel joins the keys, and
 * attention reads the values where the up projection wrote them. */
#include "latent_attention.h"

#include <inttypes.h>

#include "context_attention.h"

static const char OP[] = "latent attention";

/* The saved tensors. The first three are the node's inputs too, and Q and SHARED_KEY are saved after RoPE. */
enum { Q, SHARED_KEY, KV, OUT, LSE, RANGES, HOST_RANGES, COORDS, ROTARY_TABLE, POSITIONS };

typedef struct {
    int heads, nope_size, rope_size, v_size, first_head;
    float scale;
    int rotary_axes;
    bool interleaved;
    mg_dropout dropout;
    mg_key_exchange exchange;
} latent_attrs;

/* The inputs after RoPE, outside the autograd graph. */
typedef struct {
    latent_attrs attrs;
    mg_tensor *q, *shared_key, *table;
} rotated_inputs;

/* ---- The steps that the ops share ---- */

/* `kv_width` is that of the up projection's output. */
static int check_sizes(latent_attrs *attrs, const mg_latent_inputs *in, int64_t kv_width, const mg_batch *batch) {
    if (!batch || !in->q || !in->shared_key || mg_expect_tokens(OP, in->q, batch, mg_cols(in->q)) < 0)
        return -1;
    const int64_t heads = in->heads, rope_size = mg_cols(in->shared_key), q_width = mg_cols(in->q);
    if (mg_expect(OP, "the shared key", in->shared_key, MG_SHAPE(batch->tokens, rope_size), in->q) < 0)
        return -1;
    if (heads < 1 || q_width % heads || kv_width % heads || q_width <= heads * rope_size ||
        kv_width <= q_width - heads * rope_size)
        return mg_refuse(MG_EVALUE,
                         "%s: %" PRId64 " channels of queries and %" PRId64 " of keys and values do not make %" PRId64
                         " heads with a shared key of %" PRId64,
                         OP, q_width, kv_width, heads, rope_size);
    const int64_t nope_size = q_width / heads - rope_size, v_size = kv_width / heads - nope_size;
    if (mg_check_head_sizes(heads, 1, mg_max(nope_size + rope_size, v_size)) < 0)
        return -1;
    *attrs = (latent_attrs){in->heads,        (int)nope_size,          (int)rope_size,
                            (int)v_size,      in->first_head,          in->scale,
                            in->rotary->axes, in->rotary->interleaved, .exchange = batch->exchange};
    return 0;
}

static int rotate(const latent_attrs *s, mg_tensor *q, mg_tensor *shared_key, const mg_tensor *table,
                  const mg_tensor *positions, bool inverse) {
    const mg_rotation rotation = {table, positions, s->rotary_axes, s->interleaved, inverse};
    if (!q || !shared_key || mg_rotate_heads(q, s->heads, s->nope_size, rotation) < 0)
        return -1;
    return mg_rotate_heads(shared_key, 1, 0, rotation);
}

static int prepare(rotated_inputs *r, const mg_latent_inputs *in, int64_t kv_width, const mg_batch *batch) {
    if (check_sizes(&r->attrs, in, kv_width, batch) < 0 ||
        !(r->table = mg_rotary_table(in->rotary, r->attrs.rope_size, batch, mg_device_of(in->q))))
        return -1;
    r->q = mg_detach(in->overwrites_q ? in->q : mg_writable(in->q));
    r->shared_key = mg_detach(mg_writable(in->shared_key));
    return rotate(&r->attrs, r->q, r->shared_key, r->table, batch->positions, false);
}

static mg_latent_keys_args keys_args(const latent_attrs *s, const mg_tensor *kv, const mg_tensor *shared_key,
                                     const mg_tensor *k) {
    return (mg_latent_keys_args){kv->dtype,   mg_rows(kv),         s->heads,  s->nope_size, s->rope_size, s->v_size,
                                 mg_data(kv), mg_data(shared_key), mg_data(k)};
}

static mg_tensor *join_keys(const latent_attrs *s, const mg_tensor *kv, const mg_tensor *shared_key) {
    const int64_t width = (int64_t)s->heads * (s->nope_size + s->rope_size);
    mg_tensor *k = kv ? mg_empty(mg_device_of(kv), kv->dtype, mg_with_cols(kv, width)) : NULL;
    if (!k || !mg_numel(k))
        return k;
    const mg_latent_keys_args args = keys_args(s, kv, shared_key, k);
    return mg_kernels_of(k)->join_keys(&args) < 0 ? NULL : k;
}

/* Each of `heads` groups has one head of `size` channels, of which a view starts at `offset`. */
static mg_tensor_heads heads_of(mg_tensor *t, int64_t heads, int64_t size, int64_t offset) {
    return (mg_tensor_heads){t, offset, heads * size, size, size};
}

static mg_attention_inputs expanded_inputs(const latent_attrs *s, mg_tensor *q, mg_tensor *k, mg_tensor *kv) {
    const int qk_size = s->nope_size + s->rope_size;
    return (mg_attention_inputs){
        .qkv = {heads_of(q, s->heads, qk_size, 0), heads_of(k, s->heads, qk_size, 0),
                heads_of(kv, s->heads, s->nope_size + s->v_size, s->nope_size)},
        .groups = s->heads,
        .heads_per_group = 1,
        .qk_size = qk_size,
        .v_size = s->v_size,
        .first_head = s->first_head,
        .scale = s->scale,
        .exchange = s->exchange,
    };
}

/* Checks kv, rotates, and joins the keys. */
static int prepare_expanded(mg_attention_inputs *expanded, rotated_inputs *r, const mg_latent_inputs *in, mg_tensor *kv,
                            const mg_batch *batch) {
    if (!kv || !batch || !in->q || mg_expect(OP, "kv", kv, MG_SHAPE(batch->tokens, mg_cols(kv)), in->q) < 0 ||
        prepare(r, in, mg_cols(kv), batch) < 0)
        return -1;
    *expanded = expanded_inputs(&r->attrs, r->q, join_keys(&r->attrs, kv, r->shared_key), kv);
    return expanded->qkv[MG_K].tensor ? 0 : -1;
}

/* ---- Training ---- */

static int latent_backward(mg_node *n) {
    const latent_attrs *s = n->attrs;
    mg_tensor *const *saved = n->saved;
    mg_tensor *k = join_keys(s, saved[KV], saved[SHARED_KEY]), *dk = k ? mg_empty_like(k) : NULL, *grads[3];
    for (int i = Q; i <= KV; i++)
        if (!dk || !(grads[i] = mg_empty_like(saved[i])))
            return -1;
    const mg_attention_inputs in = expanded_inputs(s, saved[Q], k, saved[KV]);
    mg_attention_args args = mg_attention_args_of(&in, saved[OUT], saved[LSE], saved[RANGES], saved[HOST_RANGES]);
    args.dropout = s->dropout;
    args.d_out = mg_data(n->grad[0]);
    args.dq = mg_head_view_of(in.qkv[MG_Q], grads[Q]);
    args.dk = mg_head_view_of(in.qkv[MG_K], dk);
    args.dv = mg_head_view_of(in.qkv[MG_V], grads[KV]);
    const mg_latent_keys_args split = keys_args(s, grads[KV], grads[SHARED_KEY], dk);
    if (mg_run_attention(&args, true, &s->exchange, saved[RANGES], saved[HOST_RANGES]) < 0 ||
        (args.queries && mg_kernels_of(k)->split_keys(&split) < 0) ||
        rotate(s, grads[Q], grads[SHARED_KEY], saved[ROTARY_TABLE], saved[POSITIONS], true) < 0)
        return -1;
    for (int i = Q; i <= KV; i++)
        if (mg_accumulate_grad(n, i, grads[i]) < 0)
            return -1;
    return 0;
}

mg_tensor *mg_latent_attention(const mg_latent_inputs *inputs, mg_tensor *kv, const mg_batch *batch,
                               mg_dropout_state dropout) {
    rotated_inputs r;
    mg_attention_inputs expanded;
    if (prepare_expanded(&expanded, &r, inputs, kv, batch) < 0)
        return NULL;
    mg_tensor *lse = NULL, *out = mg_attention_forward(&expanded, batch->ranges, batch->host_ranges, dropout, &lse);
    if (!out)
        return NULL;
    r.attrs.dropout = mg_dropout_of(dropout);
    return mg_record(out, &(mg_op){OP,
                                   latent_backward,
                                   {inputs->q, inputs->shared_key, kv},
                                   {r.q, r.shared_key, kv, out, lse, batch->ranges, batch->host_ranges, dropout.coords,
                                    r.table, batch->positions},
                                   MG_ATTRS(r.attrs)});
}

/* ---- Generation ---- */

static int check_no_gradient(const mg_latent_inputs *in, mg_tensor *third) {
    if (!in->q || !in->shared_key || !third)
        return -1;
    return mg_check_no_cache_gradient((mg_tensor *[]){in->q, in->shared_key, third}, 3);
}

mg_tensor *mg_latent_attention_with_kv_cache(const mg_latent_inputs *inputs, mg_tensor *kv, const mg_batch *batch,
                                             mg_tensor *cache) {
    rotated_inputs r;
    mg_attention_inputs in;
    if (!cache || check_no_gradient(inputs, kv) < 0 || prepare_expanded(&in, &r, inputs, kv, batch) < 0)
        return NULL;
    const int size = in.qk_size + in.v_size;
    if (mg_expect(OP, "the KV cache", cache, MG_SHAPE(mg_cache_slots(cache), in.groups, size), kv) < 0)
        return NULL;
    const mg_kv_cache views = {heads_of(cache, in.groups, size, 0), heads_of(cache, in.groups, size, in.qk_size)};
    return mg_attention_with_kv_cache(&in, batch, views);
}

/* Multiplies each head of x by the keys' rows of its weight, or by the transpose of the values' rows. The results are
 * the first of each head's `width` channels. */
static mg_tensor *absorb(const latent_attrs *s, const mg_tensor *x, const mg_tensor *weight, bool values, int width) {
    const int64_t rank = mg_cols(weight), y_width = (int64_t)s->heads * width;
    mg_tensor *y = x ? mg_empty(mg_device_of(x), x->dtype, mg_with_cols(x, y_width)) : NULL;
    if (!y || !mg_numel(y))
        return y;
    const mg_head_gemm_args args = {
        .dtype = x->dtype,
        .tokens = mg_rows(x),
        .weight_head = (s->nope_size + s->v_size) * rank,
        .heads = s->heads,
        .rows = values ? s->v_size : s->nope_size,
        .cols = (int)rank,
        .transposed = values,
        .weight = mg_data_at(weight, values ? s->nope_size * rank : 0),
        .x = {mg_data(x), mg_cols(x), 0, mg_cols(x) / s->heads},
        .y = {mg_data(y), y_width, 0, width},
    };
    return mg_kernels_of(x)->head_gemm(&args) < 0 ? NULL : y;
}

/* The last `rope_size` channels of each head of x. */
static mg_strided_view rotated_channels(const latent_attrs *s, const mg_tensor *x) {
    const int64_t size = mg_cols(x) / s->heads;
    return (mg_strided_view){MG_SHAPE(mg_rows(x) * s->heads, s->rope_size), size - s->rope_size, {size, 1}};
}

/* Multi-query attention, in which a row of the cache is the key, and its latent is also the value. */
static mg_tensor *attend_to_latents(const rotated_inputs *r, const mg_tensor *weight, const mg_batch *batch,
                                    mg_tensor *cache) {
    const latent_attrs *s = &r->attrs;
    const int size = (int)mg_cols(cache);
    mg_tensor *q = absorb(s, r->q, weight, false, size), *lse = NULL;
    if (!q || mg_write_view(q, rotated_channels(s, q), mg_read_view(r->q, rotated_channels(s, r->q))) < 0)
        return NULL;
    const mg_attention_inputs in = {
        .qkv = {heads_of(q, s->heads, size, 0), heads_of(cache, 1, size, 0), heads_of(cache, 1, size, 0)},
        .groups = 1,
        .heads_per_group = s->heads,
        .qk_size = size,
        .v_size = size - s->rope_size,
        .scale = s->scale,
    };
    const mg_tensor *out =
        mg_attention_forward(&in, batch->cache_ranges, batch->host_cache_ranges, mg_batch_dropout(batch, 0, 0), &lse);
    return absorb(s, out, weight, true, s->v_size);
}

mg_tensor *mg_absorbed_attention(const mg_latent_inputs *inputs, mg_tensor *latent, mg_tensor *weight,
                                 const mg_batch *batch, mg_tensor *cache) {
    rotated_inputs r;
    const mg_linear_params up = {weight};
    if (!cache || check_no_gradient(inputs, latent) < 0 || mg_check_linear(OP, latent, up) < 0 ||
        prepare(&r, inputs, mg_rows(weight), batch) < 0)
        return NULL;
    const int64_t rank = mg_cols(weight), rope_size = r.attrs.rope_size, size = rank + rope_size;
    if (mg_check_head_sizes(1, r.attrs.heads, size) < 0 ||
        mg_expect(OP, "the latent", latent, MG_SHAPE(batch->tokens, rank), r.q) < 0 ||
        mg_expect(OP, "the latent cache", cache, MG_SHAPE(mg_cache_slots(cache), size), r.q) < 0)
        return NULL;
    /* The latent and the shared key are written as the key and the value of one head. */
    const mg_attention_inputs row = {
        .qkv = {[MG_K] = heads_of(latent, 1, rank, 0), heads_of(r.shared_key, 1, rope_size, 0)},
        .groups = 1,
        .qk_size = (int)rank,
        .v_size = (int)rope_size,
    };
    if (mg_append_to_cache(&row, batch, (mg_kv_cache){heads_of(cache, 1, size, 0), heads_of(cache, 1, size, rank)}) < 0)
        return NULL;
    if (batch->attends_to_cache)
        return attend_to_latents(&r, weight, batch, cache);
    mg_tensor *kv = mg_linear_forward(OP, latent, weight), *k = join_keys(&r.attrs, kv, r.shared_key), *lse = NULL;
    const mg_attention_inputs in = expanded_inputs(&r.attrs, r.q, k, kv);
    return k ? mg_attention_forward(&in, batch->ranges, batch->host_ranges, mg_batch_dropout(batch, 0, 0), &lse) : NULL;
}
