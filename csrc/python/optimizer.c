/* The Optimizer type. */
#include "bindings.h"
#include "csrc/parallel/optimizer.h"

typedef struct {
    PyObject ob_base;
    mg_optimizer optimizer;
} optimizer_object;
#define OPTIMIZER (&((optimizer_object *)self)->optimizer)

static int init(PyObject *self, PyObject *args, PyObject *kwargs) {
    mg_optimizer settings = {0};
    int is_sgd;
    if (!MG_PARSE("pddd", MG_NAMES("is_sgd", "beta1", "beta2", "eps"), &is_sgd, &settings.beta1, &settings.beta2,
                  &settings.eps))
        return -1;
    if (!(settings.beta1 >= 0 && settings.beta1 < 1 && settings.beta2 >= 0 && settings.beta2 < 1 && settings.eps > 0)) {
        PyErr_SetString(PyExc_ValueError, "optimizer: the betas and the momentum must lie in [0, 1), and eps above 0");
        return -1;
    }
    settings.is_sgd = is_sgd;
    mg_clear_optimizer(OPTIMIZER);
    *OPTIMIZER = settings;
    return 0;
}

static void dealloc(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    mg_clear_optimizer(OPTIMIZER);
    type->tp_free(self);
    Py_DECREF(type);
}

static int add_entries(PyObject *self, PyObject *entries) {
    const int count = (int)PyTuple_GET_SIZE(entries);
    mg_tensor **parameters = mg_calloc((size_t)count, sizeof(mg_tensor *));
    bool *decays = mg_calloc((size_t)count, sizeof *decays), valid = parameters && decays;
    for (int i = 0; valid && i < count; i++) {
        PyObject *parameter;
        int decay = 0;
        valid = PyArg_Parse(PyTuple_GET_ITEM(entries, i), "(Op)", &parameter, &decay) &&
                (parameters[i] = mg_py_tensor(parameter));
        decays[i] = decay;
    }
    const int status = !valid ? -1 : count ? mg_add_unit(OPTIMIZER, parameters, decays, count) : 0;
    free(parameters);
    free(decays);
    return status;
}

static PyObject *add_unit(PyObject *self, PyObject *args) {
    PyObject *entries;
    return PyArg_ParseTuple(args, "O!", &PyTuple_Type, &entries) ? MG_NONE_RESULT(add_entries(self, entries)) : NULL;
}

static PyObject *zero_grad(PyObject *self, PyObject *Py_UNUSED(arg)) {
    for (mg_unit *unit = OPTIMIZER->units; unit; unit = unit->next)
        mg_forget_gradients(unit);
    Py_RETURN_NONE;
}

/* Waits for a tensor of one element. */
static PyObject *number_of(PyObject *tensor) {
    PyObject *number = tensor ? PyObject_CallMethod(tensor, "item", NULL) : NULL;
    Py_XDECREF(tensor);
    return number;
}

static PyObject *update(PyObject *self, PyObject *args) {
    double lr, weight_decay, clip;
    PyObject *grad_scale;
    if (!PyArg_ParseTuple(args, "dddO", &lr, &weight_decay, &clip, &grad_scale))
        return NULL;
    PyObject *norm =
        number_of(MG_TENSOR_RESULT(mg_optimizer_step(OPTIMIZER, lr, weight_decay, clip, mg_py_as_tensor(grad_scale))));
    OPTIMIZER->steps += norm && isfinite(PyFloat_AsDouble(norm));
    return norm;
}

static PyObject *parameter_norm(PyObject *self, PyObject *Py_UNUSED(arg)) {
    return number_of(MG_TENSOR_RESULT(mg_parameter_norm(OPTIMIZER)));
}

static PyObject *count_zero_gradients(PyObject *self, PyObject *Py_UNUSED(arg)) {
    return number_of(MG_TENSOR_RESULT(mg_count_zero_gradients(OPTIMIZER)));
}

static mg_tensor *state_window(PyObject *self, const mg_tensor *parameter, int which) {
    for (const mg_unit *unit = OPTIMIZER->units; parameter && unit; unit = unit->next) {
        const mg_tensor *buffer = which == 0                 ? unit->master
                                  : which == 1 || which == 2 ? unit->moments[which - 1]
                                                             : NULL;
        for (int i = 0; buffer && i < unit->count; i++)
            if (unit->slots[i].parameter == parameter)
                return mg_window(buffer, unit->slots[i].first, parameter->shape);
    }
    return parameter ? mg_fail(MG_EVALUE, "optimizer: there is no state %d for this tensor", which) : NULL;
}

static PyObject *state_of(PyObject *self, PyObject *args) {
    PyObject *parameter;
    int which;
    if (!PyArg_ParseTuple(args, "Oi", &parameter, &which))
        return NULL;
    return MG_TENSOR_RESULT(state_window(self, mg_py_tensor(parameter), which));
}

static PyMethodDef methods[] = {
    {"add_unit", add_unit, METH_VARARGS, "Move a tuple of (parameter, decays) pairs of one dtype into flat buffers."},
    {"zero_grad", zero_grad, METH_NOARGS, "Forget the gradients."},
    {"update", update, METH_VARARGS,
     "update(lr, weight_decay, clip, grad_scale): one step. Returns the gradient's norm, and skips if that is not "
     "finite."},
    {"parameter_norm", parameter_norm, METH_NOARGS, "The L2 norm of all parameters."},
    {"count_zero_gradients", count_zero_gradients, METH_NOARGS, "How many entries of the gradients are zero."},
    {"state_of", state_of, METH_VARARGS,
     "state_of(parameter, which): its fp32 master copy (0) or a moment (1, 2), in place."},
    {0},
};

PyType_Spec mg_optimizer_spec = {
    "megac._C.Optimizer",
    sizeof(optimizer_object),
    0,
    MG_TYPE_FLAGS,
    (PyType_Slot[]){
        {Py_tp_doc,
         "Optimizer(is_sgd, beta1, beta2, eps): clipping, AdamW or SGD, and the cast to 16 bits, in one pass."},
        {Py_tp_new, PyType_GenericNew},
        {Py_tp_init, init},
        {Py_tp_dealloc, dealloc},
        {Py_tp_methods, methods},
        {Py_tp_members, (PyMemberDef[]){{"steps", T_LONG, offsetof(optimizer_object, optimizer.steps)}, {0}}},
        {0},
    },
};
