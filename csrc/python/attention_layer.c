/* Self-attention with its two projections, and the rotary tables that a model's layers share. */
#include "branch.h"

#include "rotary.h"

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
    if (!MG_PARSE("O!|pi", MG_NAMES("frequencies", "interleaved", "axes"), &PyTuple_Type, &frequencies, &interleaved,
                  &axes))
        return NULL;
    rotary_object *self = (rotary_object *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    self->rotary = (mg_rotary){.axes = axes, .interleaved = interleaved};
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

PyType_Spec mg_rotary_spec = {
    "megac._C.Rotary",
    sizeof(rotary_object),
    0,
    MG_TYPE_FLAGS,
    (PyType_Slot[]){
        {Py_tp_doc,
         "Rotary(frequencies, interleaved=False, axes=1): each pair of channels turns by position x frequency."},
        {Py_tp_new, new_rotary},
        {Py_tp_dealloc, dealloc_rotary},
        {0},
    },
};

enum { QKV, PROJECTION, Q_NORM, K_NORM, ROTARY, CACHE };

typedef struct {
    mg_layer base;
    int groups, heads_per_group, head_size, first_head;
    float dropout;
    unsigned long site;
    char legacy_mask;
} attention_layer;

static mg_head_layout heads_of(PyObject *self) {
    const attention_layer *layer = (attention_layer *)self;
    return (mg_head_layout){layer->groups, layer->heads_per_group, layer->head_size, layer->first_head};
}

/* The fused projection, normed. */
static mg_tensor *queries_keys_values(PyObject *self, mg_tensor *x, mg_head_layout heads, const mg_batch *batch) {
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

/* Everything between the QK norm and the output projection. */
static mg_tensor *mix_tokens(PyObject *self, mg_tensor *qkv, const mg_batch *batch) {
    const attention_layer *layer = (attention_layer *)self;
    const mg_head_layout heads = heads_of(self);
    if (!qkv || !batch || mg_check_heads(heads) < 0 ||
        (mg_has_member(self, ROTARY) && !mg_typed_member(self, ROTARY, MG_ROTARY_TYPE)))
        return NULL;
    mg_rotary *rotary = mg_has_member(self, ROTARY) ? &((rotary_object *)mg_member(self, ROTARY))->rotary : NULL;
    if (mg_has_member(self, CACHE)) {
        if (rotary && !mg_any_requires_grad(&qkv, 1)) /* else the next op refuses */
            qkv = mg_apply_rotary(qkv, heads, rotary, batch);
        return mg_attention_with_kv_cache(qkv, heads, batch, qkv ? mg_py_tensor(mg_member(self, CACHE)) : NULL);
    }
    mg_dropout_state dropout = mg_batch_dropout(batch, layer->base.training ? layer->dropout : 0, layer->site);
    dropout.legacy_mask = layer->legacy_mask;
    return mg_rotary_attention(qkv, heads, rotary, batch, dropout);
}

static mg_tensor *attend(PyObject *self, mg_tensor *x, const mg_batch *batch, mg_residual_sum *sum) {
    const mg_head_layout heads = heads_of(self);
    if (!x || !batch || mg_check_heads(heads) < 0)
        return NULL;
    mg_tensor *context = mix_tokens(self, queries_keys_values(self, x, heads, batch), batch);
    mg_linear_params params;
    mg_tensor_parallel tp;
    if (!context ||
        mg_py_output_projection(mg_typed_member(self, PROJECTION, MG_ROW_LINEAR_TYPE), sum, &params, &tp) < 0)
        return NULL;
    return mg_leave_tp_region(mg_linear(context, params), tp);
}

static PyObject *forward(PyObject *self, PyObject *args) {
    PyObject *x, *batch;
    if (!PyArg_ParseTuple(args, "OO", &x, &batch))
        return NULL;
    return MG_TENSOR_RESULT(attend(self, mg_py_tensor(x), mg_py_batch(batch), NULL));
}

static PyObject *forward_add_residual(PyObject *self, PyObject *args) {
    return mg_py_forward_add_residual(self, args, attend);
}

static PyObject *attend_alone(PyObject *self, PyObject *args) {
    PyObject *qkv, *batch;
    if (!PyArg_ParseTuple(args, "OO", &qkv, &batch))
        return NULL;
    return MG_TENSOR_RESULT(mix_tokens(self, mg_py_tensor(qkv), mg_py_batch(batch)));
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
    MG_VALUE_MEMBER(attention_layer, site, T_ULONG),
    MG_VALUE_MEMBER(attention_layer, legacy_mask, T_BOOL),
    {0},
};
static PyMethodDef methods[] = {
    {"forward", forward, METH_VARARGS, "forward(x, batch), with x [tokens, hidden]."},
    MG_FORWARD_ADD_RESIDUAL_METHOD(forward_add_residual),
    {"_attend", attend_alone, METH_VARARGS,
     "_attend(qkv, batch): rotary positions and attention, without norms or projections."},
    {0},
};

PyType_Spec mg_attention_spec =
    MG_LAYER_SPEC("Attention", attention_layer, "Self-attention over a batch's key runs.", members, methods);
