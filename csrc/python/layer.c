/* The base type of the layers, and the functions that go between layers: the residual add, dropout and the loss. */
#include "layer.h"

static int traverse(PyObject *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE(self));
    for (int i = 0; i < MG_MAX_MEMBERS; i++)
        Py_VISIT(((mg_layer *)self)->members[i]);
    return 0;
}

static int clear(PyObject *self) {
    for (int i = 0; i < MG_MAX_MEMBERS; i++)
        Py_CLEAR(((mg_layer *)self)->members[i]);
    return 0;
}

static void dealloc(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    PyObject_GC_UnTrack(self);
    clear(self);
    type->tp_free(self);
    Py_DECREF(type);
}

static PyObject *new_layer(PyTypeObject *type, PyObject *Py_UNUSED(args), PyObject *Py_UNUSED(kwargs)) {
    mg_layer *self = (mg_layer *)type->tp_alloc(type, 0);
    if (self)
        self->training = true;
    return (PyObject *)self;
}

PyType_Spec mg_layer_spec = {
    "megac._C.Layer",
    sizeof(mg_layer),
    0,
    MG_TYPE_FLAGS | Py_TPFLAGS_HAVE_GC,
    (PyType_Slot[]){
        {Py_tp_new, new_layer},
        {Py_tp_traverse, traverse},
        {Py_tp_clear, clear},
        {Py_tp_dealloc, dealloc},
        {Py_tp_members, (PyMemberDef[]){MG_VALUE_MEMBER(mg_layer, training, T_BOOL), {0}}},
        {0},
    },
};

PyObject *mg_typed_member(PyObject *layer, int index, mg_type_id type) {
    PyObject *member = mg_member(layer, index);
    if (member && PyObject_TypeCheck(member, mg_py->types[type]))
        return member;
    return mg_fail(MG_ETYPE, "%s needs a %s, but holds %s", Py_TYPE(layer)->tp_name, mg_py->types[type]->tp_name,
                   member ? Py_TYPE(member)->tp_name : "None");
}

int mg_py_tensor_parallel(PyObject *layer, mg_tensor_parallel *tp) {
    if (!layer || !mg_py_group(mg_member(layer, MG_GROUP_MEMBER), &tp->group))
        return -1;
    tp->sequence_parallel = ((mg_tp_layer *)layer)->sequence_parallel;
    return 0;
}

/* Without a batch, the mask comes from the next key of the random state. */
static int dropout_state_of(float p, PyObject *batch_object, unsigned long site, mg_dropout_state *dropout) {
    const mg_batch *batch = batch_object == Py_None ? NULL : mg_py_batch(batch_object);
    *dropout = batch ? mg_batch_dropout(batch, p, site) : (mg_dropout_state){p, p > 0 ? mg_next_key() : 0};
    if (batch && batch->shard_coords)
        dropout->coords = batch->shard_coords;
    return batch || batch_object == Py_None ? 0 : -1;
}

static PyObject *residual_add(PyObject *Py_UNUSED(module), PyObject *args, PyObject *kwargs) {
    PyObject *residual, *branch, *batch = Py_None;
    mg_residual_sum sum = {.alpha = 1};
    float p = 0;
    unsigned long site = 0;
    if (!MG_PARSE("OO|fOkf", MG_NAMES("residual", "branch", "p", "batch", "site", "alpha"), &residual, &branch, &p,
                  &batch, &site, &sum.alpha))
        return NULL;
    const mg_scope scope = mg_open_scope();
    const bool valid = mg_py_optional(residual, &sum.residual) == 0 && (sum.branch = mg_py_tensor(branch)) &&
                       dropout_state_of(p, batch, site, &sum.dropout) == 0;
    PyObject *result = valid ? mg_py_wrap_sum(&sum) : mg_py_raise();
    mg_close_scope(scope);
    return result;
}

static mg_tensor *cross_entropy_of(mg_tensor *logits, PyObject *labels, const mg_group *group) {
    if (!logits)
        return NULL;
    const int64_t cols = mg_cols(logits);
    return mg_cross_entropy(logits, mg_checked_indices("label", mg_py_as_tensor(labels), cols * mg_group_size(group)),
                            (mg_vocab_range){cols, cols * mg_group_rank(group), group});
}

static PyObject *cross_entropy(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *logits, *labels;
    const mg_group *group = NULL;
    return PyArg_ParseTuple(args, "OO|O&", &logits, &labels, mg_py_group, &group)
               ? MG_TENSOR_RESULT(cross_entropy_of(mg_py_tensor(logits), labels, group))
               : NULL;
}

static mg_tensor *linear_of(PyObject *x, PyObject *weight, PyObject *bias) {
    mg_linear_params params = {mg_py_tensor(weight)};
    return mg_py_optional(bias, &params.bias) < 0 ? NULL : mg_linear(mg_py_tensor(x), params);
}

static PyObject *linear(PyObject *Py_UNUSED(module), PyObject *args, PyObject *kwargs) {
    PyObject *x, *weight, *bias = Py_None;
    if (!MG_PARSE("OO|O", MG_NAMES("input", "weight", "bias"), &x, &weight, &bias))
        return NULL;
    return MG_TENSOR_RESULT(linear_of(x, weight, bias));
}

static PyObject *activate(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *x;
    unsigned function, gate;
    return PyArg_ParseTuple(args, "OII", &x, &function, &gate)
               ? MG_TENSOR_RESULT(mg_activate(mg_py_tensor(x), function, gate))
               : NULL;
}

PyMethodDef mg_layer_functions[] = {
    {"activate", activate, METH_VARARGS,
     "activate(x, function, gate): an MLP's activation, given as an Activation and a Gate."},
    {"residual_add", MG_KEYWORDS(residual_add),
     "Returns alpha * residual + dropout(branch, p) lazily. If a norm's with_residual reads it first, the norm's "
     "kernel computes it. The dropout mask depends only on the batch's tokens and on `site`."},
    {"cross_entropy", cross_entropy, METH_VARARGS,
     "cross_entropy(logits, labels, group=None): one fp32 loss for each label. With a group, the logits are "
     "vocabulary-parallel."},
    {"linear", MG_KEYWORDS(linear), "input @ weight.t() + bias."},
    {0},
};
