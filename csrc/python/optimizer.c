/* The Optimizer type. */
#include "bindings.h"
#include "csrc/optim/optimizer.h"

typedef struct {
    PyObject ob_base;
    mg_optimizer optimizer;
    PyObject *buckets; /* a tuple, which keeps them alive */
} optimizer_object;
#define OPTIMIZER (&((optimizer_object *)self)->optimizer)

static void clear(PyObject *self) {
    free(OPTIMIZER->buckets);
    *OPTIMIZER = (mg_optimizer){0};
    Py_CLEAR(((optimizer_object *)self)->buckets);
}

static int find_buckets(mg_optimizer *settings, PyObject *buckets) {
    if (!(settings->buckets = mg_calloc((size_t)PyTuple_GET_SIZE(buckets), sizeof(mg_bucket *))))
        return -1;
    for (mg_bucket **bucket = settings->buckets; settings->n_buckets < PyTuple_GET_SIZE(buckets);
         settings->n_buckets++, bucket++) {
        if (!(*bucket = mg_py_bucket(PyTuple_GET_ITEM(buckets, settings->n_buckets))))
            return -1;
        if (mg_device_of((*bucket)->weights) != mg_device_of(settings->buckets[0]->weights))
            return mg_refuse(MG_EVALUE, "optimizer: the parameters are on more than one device");
    }
    return 0;
}

static int init(PyObject *self, PyObject *args, PyObject *kwargs) {
    mg_optimizer settings = {0};
    PyObject *buckets;
    if (!MG_PARSE("O!O&ddd", MG_NAMES("buckets", "world", "beta1", "beta2", "eps"), &PyTuple_Type, &buckets,
                  mg_py_group, &settings.world, &settings.beta1, &settings.beta2, &settings.eps))
        return -1;
    if (!(settings.beta1 >= 0 && settings.beta1 < 1 && settings.beta2 >= 0 && settings.beta2 < 1 && settings.eps > 0)) {
        PyErr_SetString(PyExc_ValueError, "optimizer: the betas and the momentum must lie in [0, 1), and eps above 0");
        return -1;
    }
    if (find_buckets(&settings, buckets) < 0) {
        free(settings.buckets);
        mg_py_raise();
        return -1;
    }
    clear(self);
    *OPTIMIZER = settings;
    ((optimizer_object *)self)->buckets = Py_NewRef(buckets);
    return 0;
}

static void dealloc(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    clear(self);
    type->tp_free(self);
    Py_DECREF(type);
}

static PyObject *zero_grad(PyObject *self, PyObject *Py_UNUSED(arg)) {
    return MG_NONE_RESULT(mg_for_each_bucket(OPTIMIZER, mg_forget_gradients));
}

static PyObject *finish_grad_sync(PyObject *self, PyObject *Py_UNUSED(arg)) {
    return MG_NONE_RESULT(mg_sum_gradients(OPTIMIZER));
}

static PyObject *set_is_last_microbatch(PyObject *Py_UNUSED(self), PyObject *is_last) {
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
    {"set_is_last_microbatch", set_is_last_microbatch, METH_O,
     "Say whether a layer's gradients are complete once the backward pass leaves it, so that their sum may start."},
    {"finish_grad_sync", finish_grad_sync, METH_NOARGS, "Complete the sums over all ranks, as a step does first."},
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
         "Optimizer(buckets, world, beta1, beta2, eps): clipping, AdamW or SGD, and the cast to 16 bits, in one pass."},
        {Py_tp_new, PyType_GenericNew},
        {Py_tp_init, init},
        {Py_tp_dealloc, dealloc},
        {Py_tp_methods, methods},
        {Py_tp_members, (PyMemberDef[]){{"steps", T_LONG, offsetof(optimizer_object, optimizer.steps)}, {0}}},
        {0},
    },
};
