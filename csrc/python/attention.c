/* The bindings of attention: the RoPE tables that a model's layers share, the self-attention layer, and the ops. */
#include "layer.h"

#include "csrc/ops/attention.h"

/* ---- Rotary ---- */

typedef struct {
    PyObject ob_base;
    mg_rotary rotary;
} rotary_object;

static int fill_rotary(mg_rotary *rotary, PyObject *frequencies) {
    if (!PyTuple_GET_SIZE(frequencies) || rotary->axes < 1 || rotary->axes > 2)
        return mg_refuse(MG_EVALUE, "rotary: %zd frequencies on %d axes, expected some on 1 or 2",
                         PyTuple_GET_SIZE(frequencies), rotary->axes);
    mg_hold(&rotary->frequencies, mg_empty(&mg_cpu, MG_I64, MG_SHAPE(PyTuple_GET_SIZE(frequencies))));
    double *values = mg_data(rotary->frequencies);
    for (Py_ssize_t i = 0; values && !PyErr_Occurred() && i < PyTuple_GET_SIZE(frequencies); i++)
        values[i] = PyFloat_AsDouble(PyTuple_GET_ITEM(frequencies, i));
    return values && !PyErr_Occurred() ? 0 : -1;
}

static PyObject *new_rotary(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *frequencies;
    int interleaved = 0, axes = 1;
    double multiplier = 1;
    if (!MG_PARSE("O!|pid", MG_NAMES("frequencies", "interleaved", "axes", "multiplier"), &PyTuple_Type, &frequencies,
                  &interleaved, &axes, &multiplier))
        return NULL;
    rotary_object *self = (rotary_object *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    self->rotary = (mg_rotary){.axes = axes, .interleaved = interleaved, .multiplier = multiplier};
    PyObject *done = MG_NONE_RESULT(fill_rotary(&self->rotary, frequencies));
    if (!done)
        Py_CLEAR(self);
    Py_XDECREF(done);
    return (PyObject *)self;
}

static void dealloc_rotary(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    mg_release(((rotary_object *)self)->rotary.frequencies);
    mg_release(((rotary_object *)self)->rotary.table);
    type->tp_free(self);
    Py_DECREF(type);
}

int mg_py_rotary(PyObject *object, void *rotary) {
    if (!PyObject_TypeCheck(object, mg_py->types[MG_ROTARY_TYPE])) {
        PyErr_Format(PyExc_TypeError, "got a %s, expected a Rotary", Py_TYPE(object)->tp_name);
        return 0;
    }
    *(mg_rotary **)rotary = &((rotary_object *)object)->rotary;
    return 1;
}

PyType_Spec mg_rotary_spec = {
    "megac._C.Rotary",
    sizeof(rotary_object),
    0,
    MG_TYPE_FLAGS,
    (PyType_Slot[]){
        {Py_tp_doc, "Rotary(frequencies, interleaved=False, axes=1, multiplier=1): RoPE, which rotates each pair of "
                    "channels by position x frequency, and multiplies it."},
        {Py_tp_new, new_rotary},
        {Py_tp_dealloc, dealloc_rotary},
        {0},
    },
};

/* ---- The Attention layer ---- */

enum { QKV, PROJECTION, Q_NORM, K_NORM, ROTARY, CACHE };

typedef struct {
    mg_layer base;
    int groups, heads_per_group, head_size, first_head;
    float dropout, softmax_scale, softcap;
    unsigned long site;
    char legacy_mask;
} attention_layer;

static mg_head_layout heads_of(PyObject *self) {
    const attention_layer *layer = (attention_layer *)self;
    return (mg_head_layout){layer->groups,     layer->heads_per_group, layer->head_size,
                            layer->first_head, layer->softmax_scale,   layer->softcap};
}

/* The fused QKV projection, and then QK norm if the layer has it. */
static mg_tensor *project_qkv(PyObject *self, mg_tensor *x, mg_head_layout heads, const mg_batch *batch) {
    mg_tensor *qkv = mg_py_column_linear(mg_typed_member(self, QKV, MG_COLUMN_LINEAR_TYPE), x, batch);
    if (qkv && (mg_has_member(self, Q_NORM) || mg_has_member(self, K_NORM))) {
        mg_norm norms[2];
        for (int i = 0; i < 2; i++)
            if (mg_py_norm(mg_typed_member(self, Q_NORM + i, MG_NORM_TYPE), &norms[i]) < 0)
                return NULL;
        qkv = mg_head_norm(qkv, heads, norms);
    }
    return qkv;
}

/* RoPE and attention: everything between QK norm and the output projection. */
static mg_tensor *core_attention(PyObject *self, mg_tensor *qkv, const mg_batch *batch) {
    const attention_layer *layer = (attention_layer *)self;
    const mg_head_layout heads = heads_of(self);
    if (!qkv || !batch || mg_check_heads(heads) < 0 ||
        (mg_has_member(self, ROTARY) && !mg_typed_member(self, ROTARY, MG_ROTARY_TYPE)))
        return NULL;
    mg_rotary *rotary = mg_has_member(self, ROTARY) ? &((rotary_object *)mg_member(self, ROTARY))->rotary : NULL;
    if (mg_has_member(self, CACHE))
        return mg_fused_qkv_attention_with_kv_cache(qkv, heads, rotary, batch, mg_py_tensor(mg_member(self, CACHE)));
    mg_dropout_state dropout = mg_batch_dropout(batch, layer->base.training ? layer->dropout : 0, layer->site);
    dropout.legacy_mask = layer->legacy_mask;
    return mg_fused_qkv_attention(qkv, heads, rotary, batch, dropout);
}

static mg_tensor *self_attention(PyObject *self, mg_tensor *x, const mg_batch *batch, mg_residual_sum *sum) {
    const mg_head_layout heads = heads_of(self);
    if (!x || !batch || mg_check_heads(heads) < 0)
        return NULL;
    mg_tensor *context = core_attention(self, project_qkv(self, x, heads, batch), batch);
    mg_linear_params params;
    mg_tensor_parallel tp;
    if (!context ||
        mg_py_output_projection(mg_typed_member(self, PROJECTION, MG_ROW_LINEAR_TYPE), batch, sum, &params, &tp) < 0)
        return NULL;
    return mg_leave_tp_region(mg_linear(context, params), tp);
}

static PyObject *forward(PyObject *self, PyObject *args) {
    PyObject *x, *batch;
    if (!PyArg_ParseTuple(args, "OO", &x, &batch))
        return NULL;
    return MG_TENSOR_RESULT(self_attention(self, mg_py_tensor(x), mg_py_batch(batch), NULL));
}

static PyObject *forward_add_residual(PyObject *self, PyObject *args) {
    return mg_py_forward_add_residual(self, args, self_attention);
}

static PyObject *core_attention_method(PyObject *self, PyObject *args) {
    PyObject *qkv, *batch;
    if (!PyArg_ParseTuple(args, "OO", &qkv, &batch))
        return NULL;
    return MG_TENSOR_RESULT(core_attention(self, mg_py_tensor(qkv), mg_py_batch(batch)));
}

static PyMemberDef members[] = {
    MG_OBJECT_MEMBER("linear_qkv", QKV),
    MG_OBJECT_MEMBER("linear_proj", PROJECTION),
    MG_OBJECT_MEMBER("q_layernorm", Q_NORM),
    MG_OBJECT_MEMBER("k_layernorm", K_NORM),
    MG_OBJECT_MEMBER("rotary", ROTARY),
    MG_OBJECT_MEMBER("cache", CACHE),
    MG_VALUE_MEMBER(attention_layer, groups, T_INT),
    MG_VALUE_MEMBER(attention_layer, heads_per_group, T_INT),
    MG_VALUE_MEMBER(attention_layer, head_size, T_INT),
    MG_VALUE_MEMBER(attention_layer, first_head, T_INT),
    MG_VALUE_MEMBER(attention_layer, dropout, T_FLOAT),
    MG_VALUE_MEMBER(attention_layer, softmax_scale, T_FLOAT),
    MG_VALUE_MEMBER(attention_layer, softcap, T_FLOAT),
    MG_VALUE_MEMBER(attention_layer, site, T_ULONG),
    MG_VALUE_MEMBER(attention_layer, legacy_mask, T_BOOL),
    {0},
};
static PyMethodDef methods[] = {
    {"forward", forward, METH_VARARGS, "forward(x, batch), with x [tokens, hidden]."},
    MG_FORWARD_ADD_RESIDUAL_METHOD(forward_add_residual),
    {"_attend", core_attention_method, METH_VARARGS,
     "_attend(qkv, batch): RoPE and attention, without norms or projections."},
    {0},
};

PyType_Spec mg_attention_spec = MG_LAYER_TYPE_SPEC(
    "Attention", attention_layer, "Self-attention with its QKV and output projections.", members, methods);

/* ---- The ops as functions ---- */

/* A converter for "O&": a number replaces the NaN that stands for the default scale. */
static int parse_scale(PyObject *object, void *scale) {
    if (object == Py_None)
        return 1;
    const double value = PyFloat_AsDouble(object);
    if (isnan(value))
        PyErr_SetString(PyExc_ValueError, "attention: the scale is nan, expected a finite number");
    *(float *)scale = (float)value;
    return !PyErr_Occurred();
}

static int read_inputs(mg_attention_inputs *inputs, PyObject *const qkv[3], const mg_batch *batch, float scale) {
    if (mg_separate_qkv(inputs, mg_py_tensor(qkv[MG_Q]), mg_py_tensor(qkv[MG_K]), mg_py_tensor(qkv[MG_V]), batch) < 0)
        return -1;
    if (!isnan(scale))
        inputs->scale = scale;
    return 0;
}

static mg_tensor *run_attention(PyObject *const qkv[3], const mg_batch *batch, float scale, float p, uint64_t site,
                                int first_head) {
    mg_attention_inputs inputs;
    if (read_inputs(&inputs, qkv, batch, scale) < 0)
        return NULL;
    if (first_head < 0 || first_head > MG_MAX_HEAD_SIZE * MG_MAX_HEAD_SIZE)
        return mg_fail(MG_EVALUE, "attention: first_head is %d, expected the number of a head", first_head);
    inputs.first_head = first_head;
    return mg_attention(&inputs, batch, mg_batch_dropout(batch, p, site));
}

static PyObject *attention(PyObject *Py_UNUSED(module), PyObject *args, PyObject *kwargs) {
    PyObject *qkv[3], *batch;
    float scale = NAN, p = 0;
    unsigned long site = 0;
    int first_head = 0;
    if (!MG_PARSE("OOOO|O&fki", MG_NAMES("q", "k", "v", "batch", "scale", "p", "site", "first_head"), &qkv[MG_Q],
                  &qkv[MG_K], &qkv[MG_V], &batch, parse_scale, &scale, &p, &site, &first_head))
        return NULL;
    return MG_TENSOR_RESULT(run_attention(qkv, mg_py_batch(batch), scale, p, site, first_head));
}

static mg_tensor *run_with_kv_cache(PyObject *const qkv[3], const mg_batch *batch, PyObject *k_cache, PyObject *v_cache,
                                    float scale) {
    mg_attention_inputs inputs;
    mg_kv_cache cache;
    if (read_inputs(&inputs, qkv, batch, scale) < 0 ||
        mg_separate_kv_cache(&cache, mg_py_tensor(k_cache), mg_py_tensor(v_cache), &inputs) < 0)
        return NULL;
    return mg_attention_with_kv_cache(&inputs, batch, cache);
}

static PyObject *attention_with_kv_cache(PyObject *Py_UNUSED(module), PyObject *args, PyObject *kwargs) {
    PyObject *qkv[3], *batch, *k_cache, *v_cache;
    float scale = NAN;
    if (!MG_PARSE("OOOOOO|O&", MG_NAMES("q", "k", "v", "batch", "k_cache", "v_cache", "scale"), &qkv[MG_Q], &qkv[MG_K],
                  &qkv[MG_V], &batch, &k_cache, &v_cache, parse_scale, &scale))
        return NULL;
    return MG_TENSOR_RESULT(run_with_kv_cache(qkv, mg_py_batch(batch), k_cache, v_cache, scale));
}

static mg_tensor *run_fused_qkv(PyObject *qkv, const mg_batch *batch, mg_head_layout heads, float p, uint64_t site,
                                mg_rotary *rotary, bool legacy_mask) {
    if (!batch || mg_check_heads(heads) < 0)
        return NULL;
    mg_dropout_state dropout = mg_batch_dropout(batch, p, site);
    dropout.legacy_mask = legacy_mask;
    return mg_fused_qkv_attention(mg_py_tensor(qkv), heads, rotary, batch, dropout);
}

static PyObject *fused_qkv_attention(PyObject *Py_UNUSED(module), PyObject *args, PyObject *kwargs) {
    PyObject *qkv, *batch;
    mg_rotary *rotary = NULL;
    mg_head_layout heads = {0};
    float p = 0;
    unsigned long site = 0;
    int legacy_mask = 0;
    if (!MG_PARSE("OO(iii)|fki$O&pf",
                  MG_NAMES("qkv", "batch", "heads", "p", "site", "first_head", "rotary", "legacy_mask", "softcap"),
                  &qkv, &batch, &heads.groups, &heads.heads_per_group, &heads.head_size, &p, &site, &heads.first_head,
                  mg_py_rotary, &rotary, &legacy_mask, &heads.softcap))
        return NULL;
    return MG_TENSOR_RESULT(run_fused_qkv(qkv, mg_py_batch(batch), heads, p, site, rotary, legacy_mask));
}

static mg_tensor *run_head_norm(PyObject *qkv, mg_head_layout heads, PyObject *const weights[2],
                                PyObject *const biases[2], bool rms, float eps) {
    mg_norm norms[2];
    for (int i = 0; i < 2; i++) {
        norms[i] = (mg_norm){.weight = mg_py_tensor(weights[i]), .rms = rms, .eps = eps};
        if (!norms[i].weight || mg_py_optional(biases[i], &norms[i].bias) < 0)
            return NULL;
    }
    return mg_check_heads(heads) < 0 ? NULL : mg_head_norm(mg_py_tensor(qkv), heads, norms);
}

static PyObject *head_norm(PyObject *Py_UNUSED(module), PyObject *args, PyObject *kwargs) {
    PyObject *qkv, *weights[2], *biases[2] = {Py_None, Py_None};
    mg_head_layout heads = {0};
    int rms = 0;
    float eps = 1e-5f;
    if (!MG_PARSE("O(iii)OO|OO$pf", MG_NAMES("qkv", "heads", "q_weight", "k_weight", "q_bias", "k_bias", "rms", "eps"),
                  &qkv, &heads.groups, &heads.heads_per_group, &heads.head_size, &weights[0], &weights[1], &biases[0],
                  &biases[1], &rms, &eps))
        return NULL;
    return MG_TENSOR_RESULT(run_head_norm(qkv, heads, weights, biases, rms, eps));
}

static PyObject *why_slow_attention(PyObject *Py_UNUSED(module), PyObject *args) {
    const mg_kernels *kernels = mg_default_device->kernels;
    mg_dtype dtype = MG_F32;
    int qk_size, v_size = 0;
    if (!PyArg_ParseTuple(args, "O&i|i", mg_py_dtype, &dtype, &qk_size, &v_size))
        return NULL;
    if (!kernels->why_slow_attention)
        Py_RETURN_NONE;
    return Py_BuildValue("z", kernels->why_slow_attention(dtype, qk_size, v_size ? v_size : qk_size));
}

static PyObject *why_slow_scan(PyObject *Py_UNUSED(module), PyObject *args) {
    const mg_kernels *kernels = mg_default_device->kernels;
    mg_dtype dtype = MG_F32;
    int head_size, state_size;
    if (!PyArg_ParseTuple(args, "O&ii", mg_py_dtype, &dtype, &head_size, &state_size))
        return NULL;
    return Py_BuildValue("z", kernels->why_slow_scan ? kernels->why_slow_scan(dtype, head_size, state_size) : NULL);
}

PyMethodDef mg_attention_functions[] = {
    {"attention", MG_KEYWORDS(attention),
     "attention(q, k, v, batch, scale=None, p=0, site=0, first_head=0): q [tokens, heads, qk_size], k [tokens, groups, "
     "qk_size] and v [tokens, groups, v_size] give [tokens, heads * v_size]."},
    {"attention_with_kv_cache", MG_KEYWORDS(attention_with_kv_cache),
     "attention_with_kv_cache(q, k, v, batch, k_cache, v_cache, scale=None): the same without a gradient, after "
     "writing k and v to the batch's slots of the caches [slots, groups, size]."},
    {"fused_qkv_attention", MG_KEYWORDS(fused_qkv_attention),
     "fused_qkv_attention(qkv, batch, heads, p=0, site=0, first_head=0, *, rotary, legacy_mask=False, softcap=0), with "
     "heads = "
     "(groups, heads_per_group, head_size). A row of qkv holds each group's queries, key and value."},
    {"head_norm", MG_KEYWORDS(head_norm),
     "head_norm(qkv, heads, q_weight, k_weight, q_bias=None, k_bias=None, *, rms=False, eps=1e-5): QK norm of the "
     "query and key heads of a fused projection."},
    {"why_slow_attention", why_slow_attention, METH_VARARGS,
     "why_slow_attention(dtype, qk_size, v_size=qk_size): why such attention cannot use the default device's fastest "
     "kernels, or None."},
    {"why_slow_scan", why_slow_scan, METH_VARARGS,
     "why_slow_scan(dtype, head_size, state_size): the same for Mamba's scan."},
    {0},
};
