/* Connects an autograd node to its gradient hooks, which megac/core/grad_hooks.py keeps and calls. */
#include "tensor.h"

typedef struct {
    mg_grad_hooks base;
    PyObject *hooks; /* a dict that can be called with an output's number and gradient */
} python_hooks;

static bool is_empty(const mg_grad_hooks *self) { return !PyDict_GET_SIZE(((const python_hooks *)self)->hooks); }

/* The user may write to the gradient that a hook is given, and keep the one that it returns. */
static mg_tensor *run(const mg_grad_hooks *self, int slot, mg_tensor *grad) {
    PyObject *given = mg_py_wrap(mg_writable(grad));
    PyObject *result = given ? PyObject_CallFunction(((const python_hooks *)self)->hooks, "iO", slot, given) : NULL;
    mg_tensor *t = result ? mg_py_tensor(result) : NULL;
    if (t)
        t = result == given ? t : mg_copy_as(t, grad->dtype);
    Py_XDECREF(given);
    Py_XDECREF(result);
    return t;
}

static void drop(mg_grad_hooks *self) {
    Py_DECREF(((python_hooks *)self)->hooks);
    free(self);
}

PyObject *mg_py_grad_hooks(mg_tensor *t, PyObject *empty) {
    mg_node *node = t->node;
    if (!PyDict_Check(empty))
        return PyErr_Format(PyExc_TypeError, "the hooks are a %s, expected a dict", Py_TYPE(empty)->tp_name);
    if (!node || node->released)
        return PyErr_Format(PyExc_RuntimeError, "this tensor will get no gradient: %s",
                            node ? "its backward pass has already run" : "it does not require one");
    if (node->has_fused_input && t->slot)
        return PyErr_Format(PyExc_RuntimeError,
                            "the next layer has fused this tensor into its norm: call register_hook or retain_grad "
                            "before that layer runs, as in a forward hook");
    if (!node->hooks) {
        python_hooks *hooks = mg_calloc(1, sizeof *hooks);
        if (!hooks)
            return mg_py_raise();
        *hooks = (python_hooks){{is_empty, run, drop}, Py_NewRef(empty)};
        node->hooks = &hooks->base;
    }
    return Py_BuildValue("Oi", ((python_hooks *)node->hooks)->hooks, t->slot);
}
