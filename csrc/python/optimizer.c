/* The Optimizer type. */
#include "bindings.h"
#include "csrc/optim/optimizer.h"

typedef struct {
    PyObject ob_base;
    mg_optimizer optimizer;
    PyObject *units; /* a tuple, which keeps them alive */
} optimizer_object;
#define OPTIMIZER (&((optimizer_object *)self)->optimizer)

static void clear(PyObject *self) {
    free(OPTIMIZER->units);
    *OPTIMIZER = (mg_optimizer){0};
    Py_CLEAR(((optimizer_object *)self)->units);
}

static int find_units(mg_optimizer *settings, PyObject *units) {
    if (!(settings->units = mg_calloc((size_t)PyTuple_GET_SIZE(units), sizeof(mg_unit *))))
        return -1;
    for (mg_unit **unit = settings->units; settings->n_units < PyTuple_GET_SIZE(units); settings->n_units++, unit++) {
        if (!(*unit = mg_py_unit(PyTuple_GET_ITEM(units, settings->n_units))))
            return -1;
        if (mg_device_of((*unit)->weights) != mg_device_of(settings->units[0]->weights))
            return mg_refuse(MG_EVALUE, "optimizer: the parameters are on more than one device");
    }
    return 0;
}

static int init(PyObject *self, PyObject *args, PyObject *kwargs) {
    mg_optimizer settings = {0};
    PyObject *units;
    if (!MG_PARSE("O!O&ddd", MG_NAMES("units", "world", "beta1", "beta2", "eps"), &PyTuple_Type, &units, mg_py_group,
                  &settings.world, &settings.beta1, &settings.beta2, &settings.eps))
        return -1;
    if (!(settings.beta1 >= 0 && settings.beta1 < 1 && settings.beta2 >= 0 && settings.beta2 < 1 && settings.eps > 0)) {
        PyErr_SetString(PyExc_ValueError, "optimizer: the betas and the momentum must lie in [0, 1), and eps above 0");
        return -1;
    }
    if (find_units(&settings, units) < 0) {
        free(settings.units);
        mg_py_raise();
        return -1;
    }
    clear(self);
    *OPTIMIZER = settings;
    ((optimizer_object *)self)->units = Py_NewRef(units);
    return 0;
}

static void dealloc(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    clear(self);
    type->tp_free(self);
    Py_DECREF(type);
}

static PyObject *zero_grad(PyObject *self, PyObject *Py_UNUSED(arg)) {
    return MG_NONE_RESULT(mg_for_each_unit(OPTIMIZER, mg_forget_gradients));
}

static PyObject *sum_gradients(PyObject *self, PyObject *Py_UNUSED(arg)) {
    return MG_NONE_RESULT(mg_sum_gradients(OPTIMIZER));
}

static PyObject *set_last_backward(PyObject *Py_UNUSED(self), PyObject *is_last) {
    mg_is_last_backward = is_last == Py_True;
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

static PyObject *count_nonzero_gradients(PyObject *self, PyObject *Py_UNUSED(arg)) {
    return number_of(MG_TENSOR_RESULT(mg_count_nonzero_gradients(OPTIMIZER)));
}

static PyMethodDef methods[] = {
    {"set_last_backward", set_last_backward, METH_O,
     "Say whether a layer's gradients are complete once the backward pass leaves it, so that their sum may start."},
    {"sum_gradients", sum_gradients, METH_NOARGS, "Complete the sums over all ranks, as a step does first."},
    {"zero_grad", zero_grad, METH_NOARGS, "Forget the gradients."},
    {"update", update, METH_VARARGS,
     "update(lr, weight_decay, clip, grad_scale): one step. Returns the gradient's norm, and skips if that is not "
     "finite."},
    {"parameter_norm", parameter_norm, METH_NOARGS, "The L2 norm of all parameters."},
    {"count_nonzero_gradients", count_nonzero_gradients, METH_NOARGS,
     "How many entries of the gradients are not zero."},
    {0},
};

PyType_Spec mg_optimizer_spec = {
    "megac._C.Optimizer",
    sizeof(optimizer_object),
    0,
    MG_TYPE_FLAGS,
    (PyType_Slot[]){
        {Py_tp_doc,
         "Optimizer(units, world, beta1, beta2, eps): clipping, AdamW or SGD, and the cast to 16 bits, in one pass."},
        {Py_tp_new, PyType_GenericNew},
        {Py_tp_init, init},
        {Py_tp_dealloc, dealloc},
        {Py_tp_methods, methods},
        {Py_tp_members, (PyMemberDef[]){{"steps", T_LONG, offsetof(optimizer_object, optimizer.steps)}, {0}}},
        {0},
    },
};
