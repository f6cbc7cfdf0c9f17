#include "grouped_gemm.h"

int mg_check_grouped_fp8(const char *op, const mg_fp8_state *fp8, const mg_tensor *weight) {
    if (mg_check_fp8(op, fp8, weight) < 0)
        return -1;
    if (fp8->blockwise && (weight->shape.dim[1] % MG_FP8_BLOCK || mg_cols(weight) % MG_FP8_BLOCK))
        return mg_refuse(MG_EVALUE,
                         "%s: blockwise FP8 needs widths that are multiples of %d, but a weight has shape %s", op,
                         MG_FP8_BLOCK, mg_shape_str(weight->shape).text);
    return 0;
}

/* An amax or a plain cast reads every row. */
static int clear_spare_rows(const mg_grouped_operand *x, const mg_expert_rows *rows) {
    const mg_spare_rows_args args = {*rows, mg_cols(x->values) * mg_dtype_size(x->values->dtype), mg_data(x->values)};
    return x->is_gathered ? 0 : mg_kernels_of(x->values)->clear_spare_rows(&args);
}

static int cast_operands(const mg_grouped_linear *layer, mg_grouped_operand *a, mg_grouped_gemm_args *args) {
    mg_fp8_tensor weight, cast = {.amax = a->amax};
    if (mg_fp8_weight(layer->fp8, layer->weight, args->trans_b ? MG_FP8_Q : MG_FP8_TRANSPOSED, &weight) < 0 ||
        clear_spare_rows(a, &args->rows) < 0 ||
        mg_fp8_cast(layer->fp8, args->trans_b ? MG_FP8_INPUT : MG_FP8_GRAD, a->values, MG_FP8_Q, &cast) < 0)
        return -1;
    a->amax = cast.amax;
    args->fp8_a = mg_fp8_matrix_of(cast.q);
    args->fp8_b = mg_fp8_matrix_of(args->trans_b ? weight.q : weight.transposed);
    return 0;
}

mg_tensor *mg_grouped_gemm(const mg_grouped_linear *layer, mg_grouped_operand *a, mg_grouped_gemm_args args) {
    const mg_tensor *weight = layer->weight;
    args.n = !args.trans_b ? mg_cols(weight) : args.gate ? weight->shape.dim[1] / 2 : weight->shape.dim[1];
    mg_tensor *c =
        a->values ? mg_empty(mg_device_of(weight), weight->dtype, MG_SHAPE(args.rows.capacity, args.n)) : NULL;
    if (!c || !mg_numel(c))
        return c;
    args.dtype = c->dtype;
    args.k = mg_cols(a->values);
    args.gathers = a->is_gathered;
    args.c = mg_data(c);
    if (!layer->fp8) {
        args.a = mg_data(a->values);
        args.b = mg_data(weight);
    } else if (cast_operands(layer, a, &args) < 0) {
        return NULL;
    }
    return mg_kernels_of(c)->grouped_gemm(&args) < 0 ? NULL : c;
}

/* The transposed cast of x's padded rows, which the cast kernel gathers. An input has been cast before. */
static int cast_padded_rows(const mg_fp8_state *fp8, mg_fp8_role role, const mg_grouped_operand *x,
                            const mg_pad_rows_args *padded, mg_fp8_matrix *out) {
    const mg_tensor *values = mg_fp8_aligned(x->values);
    mg_fp8_tensor cast = {.amax = x->amax};
    if (!values || (mg_needs_amax(fp8) && !cast.amax &&
                    (clear_spare_rows(x, &padded->rows) < 0 || !(cast.amax = mg_amax_of(values)))))
        return -1;
    mg_tensor gathered = *values;
    gathered.shape = MG_SHAPE(mg_padded_slots(&padded->rows), mg_cols(values));
    mg_fp8_cast_args args;
    const int options = MG_FP8_TRANSPOSED | (role == MG_FP8_INPUT ? MG_FP8_AGAIN : 0);
    if (mg_prepare_fp8_cast(fp8, role, &gathered, options, &cast, &args) < 0)
        return -1;
    args.x = mg_data(values);
    args.row_index = x->is_gathered ? padded->token : padded->row;
    *out = mg_fp8_matrix_of(cast.transposed);
    return mg_kernels_of(values)->fp8_cast(&args);
}

static int cast_wgrad_operands(const mg_fp8_state *fp8, const mg_grouped_operand *dy, const mg_grouped_operand *x,
                               mg_grouped_wgrad_args *args) {
    const int64_t count = mg_padded_slots(&args->rows);
    const mg_tensor *indices = mg_empty(mg_device_of(x->values), MG_I32, MG_SHAPE(2, count));
    if (!indices)
        return -1;
    const mg_pad_rows_args padded = {args->rows, mg_data(indices), mg_data_at(indices, count)};
    if (mg_kernels_of(indices)->pad_expert_rows(&padded) < 0 ||
        cast_padded_rows(fp8, MG_FP8_GRAD, dy, &padded, &args->fp8_a) < 0)
        return -1;
    return cast_padded_rows(fp8, MG_FP8_INPUT, x, &padded, &args->fp8_b);
}

int mg_grouped_wgrad(mg_tensor *d_weight, bool accumulate, const mg_fp8_state *fp8, const mg_expert_rows *rows,
                     const mg_grouped_operand *dy, const mg_grouped_operand *x) {
    if (!d_weight || !x->values)
        return -1;
    const bool in_fp8 = fp8 && fp8->wgrad;
    mg_grouped_wgrad_args args = {x->values->dtype,
                                  *rows,
                                  mg_cols(dy->values),
                                  mg_cols(x->values),
                                  in_fp8 ? NULL : mg_data(dy->values),
                                  in_fp8 ? NULL : mg_data(x->values),
                                  mg_data(d_weight),
                                  dy->is_gathered,
                                  accumulate};
    const mg_scope scope = mg_open_scope();
    const int status =
        in_fp8 && cast_wgrad_operands(fp8, dy, x, &args) < 0 ? -1 : mg_kernels_of(d_weight)->grouped_wgrad(&args);
    mg_close_scope(scope);
    return status;
}
