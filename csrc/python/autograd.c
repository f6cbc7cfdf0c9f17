/* Autograd nodes whose backward pass calls Python: a user's Function, and activation recomputation (checkpoint). */
#include "bindings.h"

typedef struct {
    PyObject *function, *args;
    mg_random_state random;
    int64_t versions; /* the sum of the tensor arguments' version counters before the first run */
} python_attrs;

static void release_python_attrs(void *attrs) {
    Py_CLEAR(((python_attrs *)attrs)->function);
    Py_CLEAR(((python_attrs *)attrs)->args);
}

/* Converts a function's result (a tuple, a list or a single object) to a tuple. */
static PyObject *as_tuple(PyObject *result) {
    if (!result)
        return NULL;
    return PyTuple_Check(result) || PyList_Check(result) ? PySequence_Tuple(result) : PyTuple_Pack(1, result);
}

static int tensor_or_null(PyObject *object, mg_tensor **t) {
    return mg_py_optional(mg_py_is_tensor(object) ? object : NULL, t);
}

/* Returns `result` with the same structure, and each floating-point Tensor replaced by an output of the node. */
static PyObject *attach_outputs(mg_node *node, PyObject *result, PyObject *outputs) {
    PyObject *attached = PyTuple_New(node->n_out);
    for (int i = 0; attached && i < node->n_out; i++) {
        PyObject *output = PyTuple_GET_ITEM(outputs, i);
        mg_tensor *t;
        if (tensor_or_null(output, &t) == 0 && (!t || !mg_is_float(t->dtype))) {
            output = Py_NewRef(output);
        } else {
            if ((t = mg_detach(t)))
                mg_attach(t, node, i);
            output = mg_py_wrap(t);
        }
        if (output)
            PyTuple_SET_ITEM(attached, i, output);
        else
            Py_CLEAR(attached);
    }
    if (attached && !PyTuple_Check(result))
        Py_SETREF(attached,
                  PyList_Check(result) ? PySequence_List(attached) : Py_NewRef(PyTuple_GET_ITEM(attached, 0)));
    return attached;
}

static PyObject *record(const char *name, mg_backward_fn *backward, python_attrs attrs, PyObject *inputs,
                        PyObject *result) {
    const mg_scope scope = mg_open_scope();
    const int n_in = inputs ? (int)PyTuple_GET_SIZE(inputs) : 0;
    PyObject *attached = NULL, *outputs = as_tuple(result);
    mg_node *node = NULL;
    mg_tensor **in = mg_calloc((size_t)n_in, sizeof(mg_tensor *));
    if (!outputs || !in)
        goto done;
    for (int i = 0; i < n_in; i++)
        if (tensor_or_null(PyTuple_GET_ITEM(inputs, i), &in[i]) < 0)
            goto done;
    if (!(node = mg_new_node(name, backward, in, n_in, (int)PyTuple_GET_SIZE(outputs), sizeof attrs)))
        goto done;
    Py_INCREF(attrs.function);
    Py_XINCREF(attrs.args);
    *(python_attrs *)node->attrs = attrs;
    node->drop_attrs = release_python_attrs;
    attached = attach_outputs(node, result, outputs);
done:
    free(in);
    Py_XDECREF(outputs);
    mg_release_node(node);
    mg_close_scope(scope);
    return attached ? attached : mg_py_raise();
}

/* ---- Function ---- */

static int accumulate_input_grads(mg_node *n, PyObject *grads) {
    if (PyTuple_GET_SIZE(grads) != n->n_in)
        return mg_refuse(MG_EVALUE, "a Function's backward returned %zd gradients for %d inputs",
                         PyTuple_GET_SIZE(grads), n->n_in);
    for (int i = 0; i < n->n_in; i++) {
        mg_tensor *grad;
        if (mg_py_optional(PyTuple_GET_ITEM(grads, i), &grad) < 0)
            return -1;
        if (grad && mg_needs_input_grad(n, i) && !mg_same_shape(grad->shape, n->in[i].shape))
            return mg_refuse(MG_EVALUE, "a Function's gradient for input %d has shape %s, expected %s", i,
                             mg_shape_str(grad->shape).text, mg_shape_str(n->in[i].shape).text);
        if (!grad || !mg_needs_input_grad(n, i))
            continue;
        /* The gradient is read only when the input's node runs. Copy it, or the user could change it before then. */
        if (mg_accumulate_grad(n, i, n->in[i].node->backward ? mg_copy_as(grad, n->in[i].dtype) : grad) < 0)
            return -1;
    }
    return 0;
}

/* Other nodes may hold the same gradient, so the user gets one that is safe to write to. */
static int function_backward(mg_node *n) {
    PyObject *incoming = PyTuple_New(n->n_out);
    for (int i = 0; incoming && i < n->n_out; i++) {
        PyObject *grad = n->grad[i] ? mg_py_wrap(mg_writable(n->grad[i])) : Py_NewRef(Py_None);
        if (grad)
            PyTuple_SET_ITEM(incoming, i, grad);
        else
            Py_CLEAR(incoming);
    }
    PyObject *result = incoming ? PyObject_CallObject(((python_attrs *)n->attrs)->function, incoming) : NULL;
    PyObject *grads = as_tuple(result);
    const int status = grads ? accumulate_input_grads(n, grads) : -1;
    Py_XDECREF(incoming);
    Py_XDECREF(result);
    Py_XDECREF(grads);
    return status;
}

static PyObject *record_function(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *backward, *inputs, *result;
    if (!PyArg_ParseTuple(args, "OO!O", &backward, &PyTuple_Type, &inputs, &result))
        return NULL;
    return record("Function", function_backward, (python_attrs){backward}, inputs, result);
}

static const char SAVED[] = "megac.saved";

typedef struct {
    mg_tensor *tensor;
    uint64_t version;
} saved_tensor;

static void release_saved(PyObject *capsule) {
    saved_tensor *saved = PyCapsule_GetPointer(capsule, SAVED);
    mg_release(saved->tensor);
    free(saved);
}

static PyObject *save_tensor(PyObject *Py_UNUSED(module), PyObject *tensor) {
    saved_tensor *saved = mg_calloc(1, sizeof *saved);
    PyObject *capsule = saved ? PyCapsule_New(saved, SAVED, release_saved) : NULL;
    if (!capsule) {
        free(saved);
        return mg_py_raise();
    }
    const mg_scope scope = mg_open_scope();
    if (!(saved->tensor = mg_retain(mg_save(mg_py_tensor(tensor), &saved->version))))
        Py_SETREF(capsule, mg_py_raise());
    mg_close_scope(scope);
    return capsule;
}

static PyObject *restore_tensor(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *capsule, *original;
    const char *op;
    const saved_tensor *saved = PyArg_ParseTuple(args, "OO!s", &capsule, mg_py->types[MG_TENSOR_TYPE], &original, &op)
                                    ? PyCapsule_GetPointer(capsule, SAVED)
                                    : NULL;
    if (!saved || mg_check_saved(op, saved->tensor, saved->version) < 0)
        return mg_py_raise();
    const mg_tensor *now = ((mg_py_tensor_object *)original)->tensor;
    return now && now->storage == saved->tensor->storage ? Py_NewRef(original)
                                                         : MG_TENSOR_RESULT(mg_detach(saved->tensor));
}

/* ---- Recomputation ---- */

/* The first run and the recomputation use a private RNG state, so that other threads cannot change their dropout. */
static PyObject *call_with_rng(const python_attrs *attrs, bool grad_enabled, mg_random_state *random) {
    const bool was_enabled = mg_set_grad_enabled(grad_enabled);
    mg_random_state *outer = mg_thread_random;
    mg_thread_random = random;
    PyObject *result = PyObject_CallObject(attrs->function, attrs->args);
    mg_thread_random = outer;
    mg_set_grad_enabled(was_enabled);
    return result;
}

static PyObject *run_first(const python_attrs *attrs) {
    mg_random_state after = attrs->random;
    PyObject *result = call_with_rng(attrs, false, &after);
    after.sample += mg_random.sample - attrs->random.sample; /* add what other threads consumed meanwhile */
    after.draws += mg_random.draws - attrs->random.draws;
    mg_random = after;
    return result;
}

/* Also materializes lazy inputs, which must not happen inside the function that runs twice. */
static int sum_versions(PyObject *inputs, int64_t *versions) {
    mg_tensor *t;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(inputs); i++) {
        if (tensor_or_null(PyTuple_GET_ITEM(inputs, i), &t) < 0)
            return -1;
        *versions += t ? (int64_t)t->storage->version : 0;
    }
    return 0;
}

/* The recomputation takes the original inputs, not detached copies, so its nodes join the running backward pass.
 * Gradients therefore accumulate in the same order as without recomputation, and have the same bits. */
static int checkpoint_backward(mg_node *n) {
    const python_attrs *attrs = n->attrs;
    int64_t versions = 0;
    if (sum_versions(attrs->args, &versions) < 0)
        return -1;
    if (versions != attrs->versions)
        return mg_refuse(MG_ESTATE, "backward: an argument of checkpoint has been changed in place");
    mg_random_state random = attrs->random;
    PyObject *result = call_with_rng(attrs, true, &random), *outputs = as_tuple(result);
    int status = outputs ? 0 : -1;
    if (outputs && PyTuple_GET_SIZE(outputs) != n->n_out)
        status = mg_refuse(MG_ESTATE, "checkpoint: the rerun gave %zd results, and the first run %d",
                           PyTuple_GET_SIZE(outputs), n->n_out);
    for (int i = 0; status == 0 && i < n->n_out; i++)
        if (n->grad[i])
            status = mg_accumulate_tensor_grad(mg_py_tensor(PyTuple_GET_ITEM(outputs, i)), n->grad[i]);
    Py_XDECREF(result);
    Py_XDECREF(outputs);
    return status;
}

static PyObject *checkpoint(PyObject *Py_UNUSED(module), PyObject *args) {
    python_attrs attrs = {.random = mg_random};
    if (!PyArg_ParseTuple(args, "OO!", &attrs.function, &PyTuple_Type, &attrs.args))
        return NULL;
    if (!mg_grad_enabled())
        return PyObject_CallObject(attrs.function, attrs.args);
    PyObject *result = MG_NONE_RESULT(sum_versions(attrs.args, &attrs.versions));
    if (result)
        Py_SETREF(result, run_first(&attrs));
    if (result)
        Py_SETREF(result, record("checkpoint", checkpoint_backward, attrs, NULL, result));
    return result;
}

PyMethodDef mg_autograd_functions[] = {
    {"record_function", record_function, METH_VARARGS,
     "record_function(backward, inputs, result): the result, joined to the graph through a Python backward."},
    {"save_tensor", save_tensor, METH_O, "Save a tensor for the backward pass; see restore_tensor."},
    {"restore_tensor", restore_tensor, METH_VARARGS,
     "restore_tensor(saved, tensor, op): the tensor with the values that it had then, or an error that names `op`."},
    {"checkpoint", checkpoint, METH_VARARGS,
     "checkpoint(function, args): function(*args), keeping only args, and running it again in the backward pass."},
    {0},
};
