/* The ops of a Mamba-2 mixer.
 *
 * The first is the convolution and the scan. It saves its input, and caches the convolution's output if memory allows;
 * its backward pass recomputes the SSM states. */
#include "mamba.h"

#include <inttypes.h>
#include <stdlib.h>

#include "csrc/core/graph.h"
#include "csrc/core/split_batch.h"

enum { PROJECTED, CONV_WEIGHT, CONV_BIAS, DT_BIAS, A_LOG, SKIP, INPUTS, START = INPUTS, SEQUENCES };
enum { SEQUENCE_FIELDS = sizeof(mg_sequence) / sizeof(int32_t) };

typedef struct {
    mg_scan_settings settings;
    int longest;
    mg_cached_activation conv_output;
} scan_attrs;

typedef struct {
    mg_conv_args conv;
    mg_scan_args scan;
} mixer_args;

static mixer_args arguments(scan_attrs attrs, mg_tensor *const *t, const mg_tensor *xbc, const mg_tensor *y) {
    const mg_scan_settings s = attrs.settings;
    const int64_t tokens = mg_rows(y), inner = mg_cols(y), channels = mg_cols(xbc), stride = mg_cols(t[PROJECTED]);
    const mg_sequences sequences = {(int)mg_rows(t[SEQUENCES]), attrs.longest, mg_data(t[SEQUENCES])};
    return (mixer_args){
        {y->dtype, tokens, channels, stride, (int)mg_cols(t[CONV_WEIGHT]), mg_data(t[START]),
         mg_data_at(t[PROJECTED], inner), mg_data(t[CONV_WEIGHT]), mg_data(t[CONV_BIAS]), mg_data(xbc),
         .sequences = sequences},
        {y->dtype, tokens, stride, s.heads, s.head_size, s.groups, s.state_size, s.dt_min, s.dt_max, sequences,
         mg_data(xbc), mg_data_at(t[PROJECTED], inner + channels), mg_data(t[DT_BIAS]), mg_data(t[A_LOG]),
         mg_data(t[SKIP]), mg_data(y)},
    };
}

static mg_tensor *new_rows(const mg_tensor *like, int64_t cols) {
    return mg_empty(mg_device_of(like), like->dtype, mg_with_cols(like, cols));
}

/* The second output's gradient arrives with z's part filled in by the gated norm, and this fills in the rest. */
static int scan_backward(mg_node *n) {
    const mg_tensor *projected = n->saved[PROJECTED], *dy = n->grad[0];
    const int64_t channels = mg_rows(n->saved[CONV_WEIGHT]);
    mg_tensor *grad =
        n->grad[1] ? mg_writable(n->grad[1]) : mg_full(mg_device_of(projected), projected->dtype, projected->shape, 0);
    mg_tensor *cached = mg_take_cached(&((scan_attrs *)n->attrs)->conv_output, mg_device_of(projected));
    mg_tensor *xbc = !grad ? NULL : cached ? cached : new_rows(grad, channels);
    float *grads[INPUTS] = {0};
    for (int input = CONV_WEIGHT; xbc && input < INPUTS; input++)
        if (!(grads[input] = mg_data(mg_grad_buffer(n, input, NULL))))
            return -1;
    if (!xbc)
        return -1;
    mixer_args args = arguments(*(scan_attrs *)n->attrs, n->saved, xbc, dy);
    args.conv.dv = mg_data_at(grad, mg_cols(dy));
    args.conv.d_weight = grads[CONV_WEIGHT];
    args.conv.d_bias = grads[CONV_BIAS];
    args.scan.d_raw_dt = mg_data_at(grad, mg_cols(dy) + channels);
    args.scan.d_dt_bias = grads[DT_BIAS];
    args.scan.d_a_log = grads[A_LOG];
    args.scan.d_skip = grads[SKIP];
    const mg_kernels *kernels = mg_kernels_of(grad);
    if (args.scan.tokens && ((!cached && kernels->conv_forward(&args.conv) < 0) ||
                             kernels->scan_backward(&args.scan) < 0 || kernels->conv_backward(&args.conv) < 0))
        return -1;
    return mg_accumulate_grad(n, PROJECTED, grad);
}

static int check_inputs(const mg_tensor *projected, mg_scan_settings s, const mg_scan_weights *w,
                        const mg_batch *batch) {
    if (mg_min(mg_min(s.heads, s.groups), mg_min(s.head_size, s.state_size)) < 1 || s.heads % s.groups ||
        s.head_size > MG_MAX_HEAD_SIZE || s.state_size > MG_MAX_STATE_SIZE)
        return mg_refuse(MG_EVALUE,
                         "mamba: %d heads of size %d in %d groups, with states of size %d; the groups must divide the "
                         "heads, a head's size be from 1 to %d, and a state's from 1 to %d",
                         s.heads, s.head_size, s.groups, s.state_size, MG_MAX_HEAD_SIZE, MG_MAX_STATE_SIZE);
    const int64_t inner = (int64_t)s.heads * s.head_size, channels = inner + 2 * (int64_t)s.groups * s.state_size;
    const int64_t taps = mg_cols(w->conv_weight);
    if (taps < 2 || taps > MG_MAX_CONV_WIDTH)
        return mg_refuse(MG_EVALUE, "mamba: the convolution has a width of %" PRId64 ", expected 2 to %d", taps,
                         MG_MAX_CONV_WIDTH);
    if (mg_expect_tokens("mamba", projected, batch, inner + channels + s.heads) < 0 ||
        mg_expect("mamba", "the convolution's weight", w->conv_weight, MG_SHAPE(channels, 1, taps), projected) < 0 ||
        mg_expect("mamba", "the convolution's bias", w->conv_bias, MG_SHAPE(channels), projected) < 0)
        return -1;
    return 0;
}

/* A one-element fp32 tensor on t's device, as the `like` of mg_expect. */
static mg_tensor *fp32_like(const mg_tensor *t) { return mg_empty(mg_device_of(t), MG_F32, MG_SHAPE(1)); }

static mg_tensor *checked_per_head(const char *what, mg_tensor *t, int heads, const mg_tensor *like) {
    t = mg_expect_float("mamba", what, t) < 0 ? NULL : mg_as_dtype(t, MG_F32);
    return !like || mg_expect("mamba", what, t, MG_SHAPE(heads), like) < 0 ? NULL : t;
}

static int check_cache(const mg_ssm_cache *cache, mg_scan_settings s, const mg_tensor *conv_weight) {
    const int64_t slots = cache->states->shape.dim[0];
    const mg_tensor *fp32 = fp32_like(conv_weight);
    const mg_shape conv_states = MG_SHAPE(slots, mg_cols(conv_weight) - 1, mg_rows(conv_weight));
    if (!fp32 ||
        mg_expect("mamba", "scan_states", cache->states, MG_SHAPE(slots, s.heads, s.head_size, s.state_size), fp32) <
            0 ||
        mg_expect("mamba", "conv_states", cache->conv_states, conv_states, conv_weight) < 0)
        return -1;
    return 0;
}

/* Returns the cache's slots as int32 on the host. */
static const int32_t *checked_slots(const mg_ssm_cache *cache, int64_t sequences) {
    const int64_t slots = cache->states->shape.dim[0];
    if (mg_numel(cache->slots) != sequences)
        return mg_fail(MG_EVALUE, "mamba: %" PRId64 " slots were given for the batch's %" PRId64 " sequences",
                       mg_numel(cache->slots), sequences);
    const int32_t *list = mg_data(mg_checked_indices("slot", cache->slots, slots));
    bool *taken = list ? mg_data(mg_full(&mg_cpu, MG_BOOL, MG_SHAPE(slots), 0)) : NULL;
    for (int64_t i = 0; taken && i < sequences; taken[list[i++]] = true)
        if (taken[list[i]])
            return mg_fail(MG_EVALUE, "mamba: two sequences have slot %d", list[i]);
    return taken ? list : NULL;
}

static int longest_first(const void *left, const void *right) {
    const mg_sequence *a = left, *b = right;
    return a->length != b->length ? b->length - a->length : a->first - b->first;
}

static int64_t count_sequences(const mg_batch *batch) {
    const int32_t *start = mg_data(batch->host_start);
    int64_t count = 0;
    for (int64_t end = batch->tokens; end > 0; end = start[end - 1])
        count++;
    return count;
}

/* Returns a tensor on the batch's device with an mg_sequence in each row. */
static mg_tensor *list_sequences(const mg_batch *batch, int64_t count, const int32_t *slots, int *longest) {
    mg_tensor *table = mg_empty(&mg_cpu, MG_I32, MG_SHAPE(count, SEQUENCE_FIELDS));
    if (!table)
        return NULL;
    const int32_t *start = mg_data(batch->host_start);
    mg_sequence *list = mg_data(table);
    for (int32_t i = (int32_t)count - 1, end = (int32_t)batch->tokens; i >= 0; end = list[i--].first)
        list[i] = (mg_sequence){start[end - 1], end - start[end - 1], slots ? slots[i] : i};
    qsort(list, (size_t)count, sizeof *list, longest_first);
    *longest = count ? list[0].length : 0;
    return mg_to_device(table, mg_device_of(batch->start));
}

static mg_tensor *sequences_of(const mg_batch *batch, const mg_ssm_cache *cache, int *longest) {
    if (cache && mg_is_graph_input(cache->slots)) {
        const mg_shape shape = MG_SHAPE(batch->tokens, SEQUENCE_FIELDS);
        *longest = 1;
        return mg_expect("mamba", "the slots", cache->slots, shape, batch->start) < 0 ? NULL : cache->slots;
    }
    const int64_t count = count_sequences(batch);
    const int32_t *slots = cache ? checked_slots(cache, count) : NULL;
    return cache && !slots ? NULL : list_sequences(batch, count, slots, longest);
}

static int run_cached(const mg_kernels *kernels, mixer_args args, const mg_ssm_cache *cache) {
    const bool one_token_each = args.scan.sequences.longest == 1;
    args.conv.conv_states = mg_data(cache->conv_states);
    args.scan.states = mg_data(cache->states);
    if ((!one_token_each && kernels->conv_forward(&args.conv) < 0) || kernels->conv_update(&args.conv) < 0)
        return -1;
    return (one_token_each ? kernels->scan_step : kernels->scan_forward)(&args.scan);
}

static void drop_conv_output(void *attrs) { mg_drop_cached(&((scan_attrs *)attrs)->conv_output); }

static int run(const mg_op *op, mg_tensor *xbc, mg_tensor *y, const mg_ssm_cache *cache) {
    if (!mg_numel(y))
        return 0;
    const mg_kernels *kernels = mg_kernels_of(y);
    const mixer_args args = arguments(*(const scan_attrs *)op->attrs, op->saved, xbc, y);
    if (cache)
        return run_cached(kernels, args, cache);
    return kernels->conv_forward(&args.conv) < 0 ? -1 : kernels->scan_forward(&args.scan);
}

mg_tensor *mg_mamba_scan(mg_tensor *projected, mg_scan_settings settings, const mg_scan_weights *w,
                         const mg_batch *batch, const mg_ssm_cache *cache, mg_tensor **passthrough) {
    if (!projected || mg_expect_whole_batch("Mamba's scan", batch) < 0 ||
        check_inputs(projected, settings, w, batch) < 0)
        return NULL;
    scan_attrs attrs = {settings};
    const mg_tensor *fp32 = fp32_like(projected);
    mg_op op = {"mamba scan",
                scan_backward,
                {projected, w->conv_weight, w->conv_bias, w->dt_bias, w->a_log, w->skip},
                {projected, w->conv_weight, w->conv_bias, [START] = batch->start},
                mg_detach(projected),
                MG_ATTRS(attrs)};
    static const char *const names[INPUTS] = {[DT_BIAS] = "dt_bias", "A_log", "D"};
    for (int input = DT_BIAS; input < INPUTS; input++)
        if (!(op.saved[input] = checked_per_head(names[input], op.in[input], settings.heads, fp32)))
            return NULL;
    if (cache && mg_any_requires_grad(op.in, INPUTS))
        return mg_fail(MG_ESTATE, "mamba: no gradient flows through cached states; decode under no_grad");
    if ((cache && check_cache(cache, settings, w->conv_weight) < 0) ||
        !(op.saved[SEQUENCES] = sequences_of(batch, cache, &attrs.longest)) || !(*passthrough = op.second_out))
        return NULL;
    mg_tensor *y = new_rows(projected, (int64_t)settings.heads * settings.head_size);
    const mg_scope scope = mg_open_scope(); /* frees the convolution's output before the gate needs memory */
    mg_tensor *xbc = y ? new_rows(y, mg_rows(w->conv_weight)) : NULL;
    y = !xbc || run(&op, xbc, y, cache) < 0 ? NULL : mg_record(y, &op);
    if (y && y->node) {
        y->node->drop_attrs = drop_conv_output;
        mg_cache_activation(&((scan_attrs *)y->node->attrs)->conv_output, xbc);
    }
    mg_close_scope(scope);
    return y;
}

/* ---- The gated norm and out_proj. It saves only y and z, and recomputes the norm's output in backward. ---- */

enum { Y, WEIGHT, BIAS, PASSTHROUGH, GAIN };

typedef struct {
    mg_linear_state state;
    mg_gated_norm_args args;
} gate_attrs;

static int gate_backward(mg_node *n) {
    mg_gated_norm_args args = ((gate_attrs *)n->attrs)->args;
    mg_tensor *y = mg_writable(n->saved[Y]), *out = mg_linear_dgrad(n);
    mg_tensor *grad = mg_empty_like(n->saved[PASSTHROUGH]); /* the scan's backward pass fills all but z's part */
    args.z = mg_data(n->saved[PASSTHROUGH]);
    args.weight = mg_data(n->saved[GAIN]);
    args.y = mg_data(y);
    args.out = mg_data(out);
    args.dz = mg_data(grad);
    args.d_weight = mg_data(mg_grad_buffer(n, GAIN, NULL));
    if (!y || !out || !grad || !args.d_weight || (args.tokens && mg_kernels_of(y)->gated_norm_backward(&args) < 0))
        return -1;
    if (mg_accumulate_grad(n, Y, y) < 0 || mg_accumulate_grad(n, PASSTHROUGH, grad) < 0)
        return -1;
    return mg_linear_wgrad(n, n->grad[0], out, 1);
}

mg_tensor *mg_gated_norm_linear(mg_tensor *y, mg_tensor *passthrough, mg_tensor *weight, int groups, float eps,
                                mg_linear_params params) {
    if (!y || mg_expect("mamba", "the norm's weight", weight, MG_SHAPE(mg_cols(y)), y) < 0)
        return NULL;
    const int64_t channels = mg_cols(y);
    if (groups < 1 || channels % groups)
        return mg_fail(MG_EVALUE, "mamba: %" PRId64 " channels do not divide into the norm's %d groups", channels,
                       groups);
    mg_tensor *out = mg_empty_like(y);
    mg_gated_norm_args args = {y->dtype, mg_rows(y),           channels,        channels / groups, mg_cols(passthrough),
                               eps,      mg_data(passthrough), mg_data(weight), mg_data(y),        mg_data(out)};
    if (!out || (mg_needs_amax(params.fp8) && mg_prepare_amax(out, &args.amax) < 0) ||
        (args.tokens && mg_kernels_of(y)->gated_norm_forward(&args) < 0))
        return NULL;
    args.amax = NULL;
    const gate_attrs attrs = {.args = args};
    const mg_op op = {"mamba gate",
                      gate_backward,
                      {y, params.weight, params.bias, passthrough, weight},
                      {y, params.weight, NULL, passthrough, weight},
                      MG_ATTRS(attrs)};
    return mg_run_linear(op, out, params, NULL);
}
