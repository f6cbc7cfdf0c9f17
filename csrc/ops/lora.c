/* All parts share each GEMM, so an activation is read once however many there are. For that, B is expanded to
 * [out, parts * rank], with zeros where a row and a part do not belong together. With dropout the parts' inputs differ,
 * and each has its own GEMMs with A. */
#include "fused.h"

#include <inttypes.h>

int mg_check_lora(const mg_lora *lora, const mg_tensor *x, const mg_tensor *weight) {
    const mg_lora_settings *s = &lora->settings;
    const int64_t out = mg_rows(weight), rank = mg_cols(lora->b);
    if (s->parts < 1 || s->groups < 1 || out % s->groups || rank < 1 || !mg_numel(weight))
        return mg_refuse(MG_EVALUE, "lora: a weight %s cannot have %d parts of rank %" PRId64 " in %" PRId64 " groups",
                         mg_shape_str(weight->shape).text, s->parts, rank, s->groups);
    int64_t end = 0, rows = 0;
    for (int i = 0; i < s->parts; i++) {
        if (s->part[i].first < end || s->part[i].rows < 1 || s->part[i].rows > out / s->groups - s->part[i].first)
            return mg_refuse(MG_EVALUE, "lora: part %d overlaps another, or is not inside a group of %" PRId64 " rows",
                             i, out / s->groups);
        end = s->part[i].first + s->part[i].rows;
        rows += s->groups * s->part[i].rows;
    }
    if (mg_expect("lora", "A", lora->a, MG_SHAPE(s->parts * rank, mg_cols(weight)), weight) < 0 ||
        mg_expect("lora", "B", lora->b, MG_SHAPE(rows, rank), weight) < 0)
        return -1;
    return mg_check_dropout("lora", s->dropout, x);
}

/* ---- B and its expansion ---- */

/* Copies each part of B into the expanded matrix, or with `backward`, adds each part of that matrix to B. */
static int map_parts(const mg_lora_settings *s, const mg_tensor *b, const mg_tensor *expanded, bool backward) {
    const int64_t rank = mg_cols(b), width = mg_cols(expanded);
    int64_t row = 0;
    for (int i = 0; i < s->parts; row += s->part[i++].rows) {
        const mg_operand compact = {
            .data = mg_data_at(b, row * rank), .dtype = b->dtype, .stride = {mg_numel(b) / s->groups, rank, 1}};
        const mg_operand wide = {.data = mg_data_at(expanded, s->part[i].first * width + i * rank),
                                 .dtype = expanded->dtype,
                                 .stride = {mg_numel(expanded) / s->groups, width, 1}};
        const mg_operand in[] = {compact, wide};
        if (mg_launch_map(mg_device_of(b), backward ? MG_ADD : MG_COPY, false,
                          MG_SHAPE(s->groups, s->part[i].rows, rank), backward ? compact : wide, in) < 0)
            return -1;
    }
    return 0;
}

static bool needs_expanding(const mg_lora_settings *s, const mg_tensor *b, int64_t out) {
    return s->parts > 1 || mg_rows(b) < out;
}

static const mg_tensor *expand(const mg_lora_settings *s, const mg_tensor *b, int64_t out) {
    if (!needs_expanding(s, b, out))
        return b;
    const mg_tensor *expanded = mg_full(mg_device_of(b), b->dtype, MG_SHAPE(out, s->parts * mg_cols(b)), 0);
    return !expanded || map_parts(s, b, expanded, false) < 0 ? NULL : expanded;
}

/* ---- The GEMMs with A, for each run of parts that share an input ---- */

static int input_count(const mg_lora_settings *s) { return s->dropout.p > 0 ? s->parts : 1; }

/* A tensor-parallel shard is padded on the left, so that its columns have their global numbers. */
static mg_tensor *dropped(const mg_lora_settings *s, mg_tensor *coords, int part, mg_tensor *x) {
    if (!x || s->dropout.p == 0)
        return x;
    const int64_t rows = mg_rows(x), cols = mg_cols(x), width = s->first_channel + cols;
    const mg_strided_view shard = {MG_SHAPE(rows, cols), s->first_channel, {width, 1}};
    mg_residual_sum sum = {.branch = mg_flat_view(x, 0, shard.shape),
                           .alpha = 1,
                           .dropout = {s->dropout.p, mg_fold_in(s->dropout.key, (uint64_t)part), coords}};
    if (!s->first_channel)
        return mg_add_dropout(&sum);
    mg_tensor *padded = mg_full(mg_device_of(x), x->dtype, MG_SHAPE(rows, width), 0);
    if (mg_write_view(padded, shard, sum.branch) < 0)
        return NULL;
    sum.branch = padded;
    return mg_read_view(mg_add_dropout(&sum), shard);
}

/* What the three GEMMs with A have in common: its `rank` rows for one input, and as many columns of the hidden states.
 */
typedef struct {
    int64_t tokens, in, rank, width;
} sizes;

static sizes sizes_of(const mg_lora_settings *s, const mg_tensor *a, const mg_tensor *hidden) {
    return (sizes){mg_rows(hidden), mg_cols(a), mg_rows(a) / input_count(s), mg_rows(a)};
}

static int launch(const mg_tensor *input, const mg_tensor *output, mg_gemm_args args) {
    args.dtype = input->dtype;
    args.out_dtype = output->dtype;
    args.batch = 1;
    return mg_kernels_of(output)->gemm(&args);
}

static int project_down(const mg_lora *lora, int part, mg_tensor *x, mg_tensor *hidden) {
    const mg_lora_settings *s = &lora->settings;
    const sizes z = sizes_of(s, lora->a, hidden);
    if (!(x = dropped(s, s->dropout.coords, part, x)))
        return -1;
    return launch(x, hidden,
                  (mg_gemm_args){.m = z.tokens,
                                 .n = z.rank,
                                 .k = z.in,
                                 .a = mg_data(x),
                                 .b = mg_data_at(lora->a, part * z.rank * z.in),
                                 .c = mg_data_at(hidden, part * z.rank),
                                 .lda = z.in,
                                 .ldb = z.in,
                                 .ldc = z.width,
                                 .trans_b = true,
                                 .alpha = s->scale});
}

static int input_gradient(const mg_node *n, const mg_lora_settings *s, int part, const mg_tensor *d_hidden,
                          mg_tensor *dx) {
    const mg_tensor *a = n->saved[MG_SAVED_LORA_A];
    const sizes z = sizes_of(s, a, d_hidden);
    mg_tensor *term = s->dropout.p > 0 ? mg_empty(mg_device_of(dx), dx->dtype, MG_SHAPE(z.tokens, z.in)) : dx;
    if (!term || launch(a, term,
                        (mg_gemm_args){.m = z.tokens,
                                       .n = z.in,
                                       .k = z.rank,
                                       .a = mg_data_at(d_hidden, part * z.rank),
                                       .b = mg_data_at(a, part * z.rank * z.in),
                                       .c = mg_data(term),
                                       .lda = z.width,
                                       .ldb = z.in,
                                       .ldc = z.in,
                                       .accumulate = term == dx,
                                       .alpha = 1}) < 0)
        return -1;
    return term == dx
               ? 0
               : mg_add_into(mg_flat_view(dx, 0, term->shape), dropped(s, n->saved[MG_SAVED_LORA_COORDS], part, term));
}

static int a_gradient(mg_node *n, const mg_lora_settings *s, int part, const mg_tensor *d_hidden, mg_tensor *x) {
    const sizes z = sizes_of(s, n->saved[MG_SAVED_LORA_A], d_hidden);
    const mg_tensor *d_a = mg_grad_buffer(n, MG_LORA_A, NULL);
    if (!d_a || !(x = dropped(s, n->saved[MG_SAVED_LORA_COORDS], part, x)))
        return -1;
    return launch(x, d_a,
                  (mg_gemm_args){.m = z.rank,
                                 .n = z.in,
                                 .k = z.tokens,
                                 .a = mg_data_at(d_hidden, part * z.rank),
                                 .b = mg_data(x),
                                 .c = mg_data_at(d_a, part * z.rank * z.in),
                                 .lda = z.width,
                                 .ldb = z.in,
                                 .ldc = z.in,
                                 .trans_a = true,
                                 .accumulate = true,
                                 .alpha = 1});
}

/* ---- Forward and backward. Each input's dropped copy is freed before the next is made. ---- */

int mg_lora_forward(const mg_lora *lora, mg_tensor *x, mg_tensor *y, mg_op *op) {
    const mg_lora_settings *s = &lora->settings;
    const int64_t tokens = mg_rows(x);
    mg_tensor *hidden = mg_empty(mg_device_of(x), x->dtype, MG_SHAPE(tokens, mg_rows(lora->a)));
    int status = hidden ? 0 : -1;
    for (int part = 0; status == 0 && tokens && part < input_count(s); part++) {
        const mg_scope scope = mg_open_scope();
        status = project_down(lora, part, x, hidden);
        mg_close_scope(scope);
    }
    op->in[MG_LORA_A] = op->saved[MG_SAVED_LORA_A] = lora->a;
    op->in[MG_LORA_B] = op->saved[MG_SAVED_LORA_B] = lora->b;
    op->saved[MG_SAVED_LORA_HIDDEN] = hidden;
    op->saved[MG_SAVED_LORA_COORDS] = s->dropout.coords;
    if (status < 0)
        return -1;
    /* Decoding needs a batch-invariant GEMM, and one that accumulates is not. */
    const bool accumulates = tokens > MG_SKINNY_GEMM_ROWS;
    mg_tensor *term = accumulates ? y : mg_empty_like(y);
    const mg_gemm_operands up = {hidden, expand(s, lora->b, mg_cols(y)), .trans_b = true, .accumulate = accumulates,
                                 .alpha = 1};
    return mg_gemm(term, up) < 0 ? -1 : accumulates ? 0 : mg_add_into(y, term);
}

mg_tensor *mg_lora_hidden_grad(const mg_node *n, const mg_lora_settings *s) {
    const mg_tensor *dy = n->grad[0], *b = expand(s, n->saved[MG_SAVED_LORA_B], mg_cols(dy));
    mg_tensor *d_hidden = mg_empty_like(n->saved[MG_SAVED_LORA_HIDDEN]);
    return mg_gemm(d_hidden, (mg_gemm_operands){dy, b, .alpha = s->scale}) < 0 ? NULL : d_hidden;
}

int mg_lora_dgrad(const mg_node *n, const mg_lora_settings *s, const mg_tensor *d_hidden, mg_tensor *dx) {
    int status = d_hidden ? 0 : -1;
    for (int part = 0; status == 0 && mg_numel(dx) && part < input_count(s); part++) {
        const mg_scope scope = mg_open_scope();
        status = input_gradient(n, s, part, d_hidden, dx);
        mg_close_scope(scope);
    }
    return status;
}

static int b_gradient(mg_node *n, const mg_lora_settings *s) {
    const mg_tensor *dy = n->grad[0], *hidden = n->saved[MG_SAVED_LORA_HIDDEN];
    const bool expands = needs_expanding(s, n->saved[MG_SAVED_LORA_B], mg_cols(dy));
    bool fresh = expands;
    mg_tensor *d_b = mg_grad_buffer(n, MG_LORA_B, expands ? NULL : &fresh);
    mg_tensor *product = expands ? mg_empty(mg_device_of(dy), MG_F32, MG_SHAPE(mg_cols(dy), mg_cols(hidden))) : d_b;
    if (!d_b || mg_gemm(product, (mg_gemm_operands){dy, hidden, .trans_a = true, .accumulate = !fresh, .alpha = 1}) < 0)
        return -1;
    return expands ? map_parts(s, d_b, product, true) : 0;
}

int mg_lora_wgrad(mg_node *n, const mg_lora_settings *s, const mg_tensor *d_hidden, mg_tensor *x) {
    int status = !d_hidden ? -1 : mg_needs_input_grad(n, MG_LORA_B) ? b_gradient(n, s) : 0;
    if (status < 0 || !mg_needs_input_grad(n, MG_LORA_A))
        return status;
    if (!mg_grad_buffer(n, MG_LORA_A, NULL))
        return -1;
    for (int part = 0; status == 0 && mg_numel(d_hidden) && part < input_count(s); part++) {
        const mg_scope scope = mg_open_scope();
        status = a_gradient(n, s, part, d_hidden, x);
        mg_close_scope(scope);
    }
    return status;
}
