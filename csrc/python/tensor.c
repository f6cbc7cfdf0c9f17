/* The Tensor type: construction, lazy values, attributes and backward(). */
#include "tensor.h"

#include "csrc/optim/bucket.h"

#define SELF ((mg_py_tensor_object *)self)

/* ---- Wrapping, and lazy values ---- */

static PyObject *new_object(void) { return PyType_GenericAlloc(mg_py->types[MG_TENSOR_TYPE], 0); }

PyObject *mg_py_wrap(mg_tensor *t) {
    PyObject *self = t && !PyErr_Occurred() ? new_object() : mg_py_raise();
    if (self)
        SELF->tensor = mg_retain(t);
    return self;
}

static uint64_t version_of(const mg_residual_sum *sum) {
    return sum->branch->storage->version + (sum->residual ? sum->residual->storage->version : 0);
}

PyObject *mg_py_wrap_sum(const mg_residual_sum *sum) {
    PyObject *self = !PyErr_Occurred() && mg_check_residual_sum(sum) == 0 ? new_object() : mg_py_raise();
    if (self) {
        SELF->sum = *sum;
        mg_retain(sum->residual);
        mg_retain(sum->branch);
        mg_retain(sum->dropout.coords);
        SELF->grad_enabled = mg_grad_enabled();
        SELF->version = version_of(sum);
    }
    return self;
}

static void set_value(PyObject *self, mg_tensor *value) {
    mg_hold(&SELF->tensor, value);
    mg_hold(&SELF->sum.residual, NULL);
    mg_hold(&SELF->sum.branch, NULL);
    mg_hold(&SELF->sum.dropout.coords, NULL);
}

static const mg_residual_sum *pending_sum(PyObject *self) {
    if (version_of(&SELF->sum) != SELF->version)
        return mg_fail(MG_ESTATE, "a layer's input was changed in place before its output was read; write to a clone");
    return &SELF->sum;
}

/* Materializes the object's tensor and returns a borrowed reference. Under ZeRO-3 its storage may be freed. */
static mg_tensor *tensor_of(PyObject *self) {
    if (SELF->sum.branch) {
        const mg_scope scope = mg_open_scope();
        const bool was_enabled = mg_set_grad_enabled(SELF->grad_enabled);
        mg_tensor *value = pending_sum(self) ? mg_add_dropout(&SELF->sum) : NULL;
        mg_set_grad_enabled(was_enabled);
        if (value)
            set_value(self, value);
        mg_close_scope(scope);
    } else if (!SELF->tensor) {
        if (!Py_IS_TYPE(self, mg_py->types[MG_TENSOR_TYPE]))
            Py_XDECREF(PyObject_CallMethod(self, "_materialize", NULL));
        if (!SELF->tensor && !PyErr_Occurred())
            PyErr_SetString(PyExc_RuntimeError, "this Tensor has no value");
    }
    if (!SELF->tensor || PyErr_Occurred())
        return (mg_tensor *)mg_py_raise();
    return SELF->tensor;
}

mg_tensor *mg_py_value_of(PyObject *self) {
    mg_tensor *t = tensor_of(self);
    if (t && mg_prepare_weight_access(t->storage->bucket) < 0)
        return (mg_tensor *)mg_py_raise();
    if (!t || mg_has_memory(t))
        return t;
    PyErr_SetString(PyExc_RuntimeError,
                    "under ZeRO-3 this parameter is gathered only during its layer's call; elsewhere "
                    "use its gather and assign, or megac.zero.GatheredParameters");
    return NULL;
}

mg_tensor *mg_py_tensor(PyObject *object) {
    if (PyErr_Occurred())
        return NULL;
    if (!object || !mg_py_is_tensor(object))
        return mg_fail(MG_ETYPE, "expected a megac.Tensor, got %s", object ? Py_TYPE(object)->tp_name : "nothing");
    return mg_scoped(mg_retain(mg_py_value_of(object)));
}

int mg_py_optional(PyObject *object, mg_tensor **t) {
    const bool absent = !object || object == Py_None;
    *t = absent ? NULL : mg_py_tensor(object);
    return absent || *t ? 0 : -1;
}

mg_tensor *mg_py_normalize(PyObject *self, const mg_norm *norm, mg_tensor **passthrough) {
    if (!mg_py_is_tensor(self) || !SELF->sum.branch || SELF->grad_enabled != mg_grad_enabled())
        return mg_normalize(mg_py_tensor(self), NULL, norm, passthrough);
    mg_tensor *y = mg_normalize(NULL, pending_sum(self), norm, passthrough);
    if (y)
        set_value(self, *passthrough);
    if (y && y->node)
        y->node->has_fused_input = true;
    return y;
}

/* Without a dtype, floats keep theirs. Without a device, integers stay on the host. */
static mg_tensor *construct(PyObject *data, mg_dtype dtype, mg_device *device, bool requires_grad) {
    const bool shared = mg_py_is_tensor(data);
    mg_tensor *t = shared ? mg_py_tensor(data) : mg_py_from_array(data);
    if (!t)
        return NULL;
    dtype = (int)dtype < 0 ? t->dtype : dtype;
    device = device ? device : mg_is_float(dtype) ? mg_default_device : &mg_cpu;
    t = mg_to_device(shared ? mg_copy_as(t, dtype) : mg_as_dtype(t, dtype), device);
    return !t || mg_set_requires_grad(t, requires_grad) < 0 ? NULL : t;
}

static int init(PyObject *self, PyObject *args, PyObject *kwargs) {
    PyObject *data;
    mg_dtype dtype = (mg_dtype)-1;
    mg_device *device = NULL;
    int requires_grad = 0;
    if (!MG_PARSE("O|O&O&p", MG_NAMES("data", "dtype", "device", "requires_grad"), &data, mg_py_dtype, &dtype,
                  mg_py_device, &device, &requires_grad))
        return -1;
    const mg_scope scope = mg_open_scope();
    mg_tensor *t = construct(data, dtype, device, requires_grad);
    if (t && SELF->tensor) /* new values in an old object count as a write */
        t->storage->version = SELF->tensor->storage->version + 1;
    if (t)
        set_value(self, t);
    else
        mg_py_raise();
    mg_close_scope(scope);
    return t ? 0 : -1;
}

static void dealloc(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    if (SELF->weak_references)
        PyObject_ClearWeakRefs(self);
    set_value(self, NULL);
    type->tp_free(self);
    Py_DECREF(type);
}

/* ---- Attributes ---- */

#define ATTRIBUTE(name, ...)                                                \
    static PyObject *get_##name(PyObject *self, void *Py_UNUSED(closure)) { \
        mg_tensor *t = tensor_of(self);                                     \
        return t ? (__VA_ARGS__) : NULL;                                    \
    }
ATTRIBUTE(shape, mg_py_shape_tuple(t->shape))
ATTRIBUTE(ndim, PyLong_FromLong(t->shape.ndim))
ATTRIBUTE(dtype, Py_NewRef(mg_py->dtypes[t->dtype]))
ATTRIBUTE(device, PyUnicode_FromString(mg_device_of(t)->name))
ATTRIBUTE(requires_grad, PyBool_FromLong(t->node != NULL))
ATTRIBUTE(is_leaf, PyBool_FromLong(!t->node || mg_leaf_of(t)))
ATTRIBUTE(data, MG_TENSOR_RESULT(mg_detach(t)))
ATTRIBUTE(version, PyLong_FromUnsignedLongLong(t->storage->version))
ATTRIBUTE(has_optimizer, PyBool_FromLong(t->node && t->node->bucket))

static PyObject *gradient_of(mg_tensor *t) {
    const mg_node *leaf = mg_leaf_of(t);
    if (t->retained_grad)
        return mg_py_wrap(t->retained_grad);
    if (leaf && mg_py_status(MG_NONE_RESULT(mg_prepare_grad_access(leaf->bucket, false))) < 0)
        return NULL;
    return leaf && leaf->grad[0] && !leaf->stale ? MG_TENSOR_RESULT(mg_leaf_grad_alias(t)) : Py_NewRef(Py_None);
}
ATTRIBUTE(grad, gradient_of(t))

static PyObject *get_is_materialized(PyObject *self, void *Py_UNUSED(closure)) {
    return PyBool_FromLong(SELF->tensor || SELF->sum.branch);
}

static int set_requires_grad(PyObject *self, PyObject *value, void *Py_UNUSED(closure)) {
    const int truth = value ? PyObject_IsTrue(value) : 0;
    mg_tensor *t = truth < 0 ? NULL : tensor_of(self);
    if (t && truth)
        mg_unfreeze_in_bucket(t);
    return mg_py_status(MG_NONE_RESULT(t ? mg_set_requires_grad(t, truth) : -1));
}

static int assign_grad(mg_tensor *t, PyObject *value) {
    if (!t || !mg_leaf_of(t))
        return t ? mg_refuse(MG_ESTATE, "only a leaf that requires a gradient has a grad") : -1;
    const bool clears = !value || value == Py_None;
    if (mg_prepare_grad_access(t->node->bucket, clears) < 0 || mg_release_alias(&t->node->grad_alias) < 0)
        return -1;
    if (!clears)
        return mg_write_view(mg_leaf_grad(t), mg_contiguous_view(t->shape), mg_py_as_tensor(value));
    t->node->stale = true;
    return 0;
}

static int set_grad(PyObject *self, PyObject *value, void *Py_UNUSED(closure)) {
    return mg_py_status(MG_NONE_RESULT(assign_grad(tensor_of(self), value)));
}

static int set_data(PyObject *self, PyObject *value, void *Py_UNUSED(closure)) {
    return mg_py_status(mg_py_copy(self, value ? value : Py_None));
}

static Py_ssize_t length(PyObject *self) {
    const mg_tensor *t = mg_py_value_of(self);
    if (t && !t->shape.ndim)
        PyErr_SetString(PyExc_TypeError, "a tensor without axes has no len()");
    return t && t->shape.ndim ? t->shape.dim[0] : -1;
}

static PyObject *row(PyObject *self, Py_ssize_t index) {
    PyObject *key = PyLong_FromSsize_t(index), *result = key ? mg_py_get_item(self, key) : NULL;
    Py_XDECREF(key);
    return result;
}

static PyObject *size(PyObject *self, PyObject *args) {
    long dim = 0;
    const mg_tensor *t = PyArg_ParseTuple(args, "|l", &dim) ? tensor_of(self) : NULL;
    if (t && !PyTuple_GET_SIZE(args))
        return mg_py_shape_tuple(t->shape);
    const int axis = mg_py_axis(t, dim);
    return !t || axis < 0 ? mg_py_raise() : PyLong_FromLongLong(t->shape.dim[axis]);
}

ATTRIBUTE(numel, PyLong_FromLongLong(mg_numel(t)))

/* ---- Autograd ---- */

static PyObject *requires_grad_(PyObject *self, PyObject *args) {
    PyObject *value = Py_True;
    return !PyArg_ParseTuple(args, "|O", &value) || set_requires_grad(self, value, NULL) < 0 ? NULL : Py_NewRef(self);
}

static PyObject *grad_hooks(PyObject *self, PyObject *empty) {
    mg_tensor *t = tensor_of(self);
    return t ? mg_py_grad_hooks(t, empty) : NULL;
}

static int keep_grad(mg_tensor *t, mg_tensor *grad) {
    if (!t || !grad || !(grad = mg_copy_as(grad, MG_F32)))
        return -1;
    mg_hold(&t->retained_grad, grad);
    return 0;
}

static PyObject *set_retained_grad(PyObject *self, PyObject *grad) {
    return MG_NONE_RESULT(keep_grad(tensor_of(self), mg_py_tensor(grad)));
}

/* Called between two autograd nodes, when the core's state is consistent: lets other threads run, and checks for
 * Ctrl-C. */
static int let_python_run(void) {
    PyEval_RestoreThread(PyEval_SaveThread());
    return PyErr_CheckSignals();
}

static int run_backward(mg_tensor *t, PyObject *gradient) {
    if (t && gradient == Py_None && mg_numel(t) != 1)
        return mg_refuse(MG_EVALUE, "backward: a tensor of shape %s needs a gradient argument",
                         mg_shape_str(t->shape).text);
    if (!t)
        return -1;
    mg_tensor *grad = gradient == Py_None ? mg_full(mg_device_of(t), t->dtype, t->shape, 1) : mg_py_as_tensor(gradient);
    return mg_backward(t, grad, let_python_run);
}

static PyObject *backward(PyObject *self, PyObject *args, PyObject *kwargs) {
    PyObject *gradient = Py_None;
    return MG_PARSE("|O", MG_NAMES("gradient"), &gradient) ? MG_NONE_RESULT(run_backward(mg_py_tensor(self), gradient))
                                                           : NULL;
}

static Py_hash_t hash(PyObject *self) { return PyBaseObject_Type.tp_hash(self); }

static PyGetSetDef attributes[] = {
    {"shape", get_shape},
    {"ndim", get_ndim},
    {"dtype", get_dtype},
    {"device", get_device},
    {"requires_grad", get_requires_grad, set_requires_grad},
    {"is_leaf", get_is_leaf},
    {"grad", get_grad, set_grad, "A leaf's gradient in fp32, or None if it has none. One that you keep never changes."},
    {"data", get_data, set_data, "The same memory, outside the graph. Assigning to it overwrites the elements."},
    {"_is_materialized", get_is_materialized},
    {"_version", get_version, NULL, "Changes with every write to the tensor's storage."},
    {"_has_optimizer", get_has_optimizer},
    {0},
};

static PyMethodDef methods[] = {
    {"size", size, METH_VARARGS, "The shape, or one axis of it."},
    {"dim", (PyCFunction)get_ndim, METH_NOARGS, "The number of axes."},
    {"numel", (PyCFunction)get_numel, METH_NOARGS, "The number of elements."},
    {"detach", (PyCFunction)get_data, METH_NOARGS, "The same memory, outside the graph."},
    {"requires_grad_", requires_grad_, METH_VARARGS},
    {"_grad_hooks", grad_hooks, METH_O},
    {"_set_retained_grad", set_retained_grad, METH_O},
    {"backward", MG_KEYWORDS(backward), "Add to the gradient of every leaf behind this tensor, and free the graph."},
    {0},
};

PyType_Spec mg_tensor_spec = {
    "megac.Tensor",
    sizeof(mg_py_tensor_object),
    0,
    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    (PyType_Slot[]){
        {Py_tp_doc, "Tensor(data, dtype=None, device=None, requires_grad=False): a copy of an array or a tensor."},
        {Py_tp_new, PyType_GenericNew},
        {Py_tp_init, init},
        {Py_tp_dealloc, dealloc},
        {Py_tp_hash, hash},
        {Py_tp_getset, attributes},
        {Py_tp_methods, methods},
        {Py_tp_members,
         (PyMemberDef[]){{"__weaklistoffset__", T_PYSSIZET, offsetof(mg_py_tensor_object, weak_references), READONLY},
                         {0}}},
        {Py_tp_richcompare, mg_py_compare},
        {Py_nb_add, mg_py_add},
        {Py_nb_subtract, mg_py_subtract},
        {Py_nb_multiply, mg_py_multiply},
        {Py_nb_true_divide, mg_py_divide},
        {Py_nb_floor_divide, mg_py_floor_divide},
        {Py_nb_remainder, mg_py_remainder},
        {Py_nb_power, mg_py_power},
        {Py_nb_matrix_multiply, mg_py_matmul},
        {Py_nb_and, mg_py_and},
        {Py_nb_or, mg_py_or},
        {Py_nb_negative, mg_py_negative},
        {Py_nb_absolute, mg_py_absolute},
        {Py_nb_invert, mg_py_invert},
        {Py_nb_bool, mg_py_as_bool},
        {Py_nb_float, mg_py_as_float},
        {Py_nb_int, mg_py_as_int},
        {Py_nb_index, mg_py_as_index},
        {Py_sq_length, length},
        {Py_sq_item, row},
        {Py_mp_subscript, mg_py_get_item},
        {Py_mp_ass_subscript, mg_py_set_item},
        {0},
    },
};
