/* The Optimizer type. */
#include "optimizer.h"

typedef struct {
    PyObject ob_base;
    mg_optimizer optimizer;
    PyObject *buckets; /* a tuple, which keeps them alive */
} optimizer_object;
#define OPTIMIZER (&((optimizer_object *)self)->optimizer)

static void clear(PyObject *self) {
    free(OPTIMIZER->buckets);
    mg_destroy_muon(&OPTIMIZER->muon);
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
    if (!MG_PARSE("O!O&", MG_NAMES("buckets", "world"), &PyTuple_Type, &buckets, mg_py_group, &settings.world))
        return -1;
    if (find_buckets(&settings, buckets) < 0) {
        free(settings.buckets);
        mg_py_raise();
        return -1;
    }
    clear(self);
    *OPTIMIZER = settings;
    mg_link_buckets(OPTIMIZER);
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
    return MG_NONE_RESULT(mg_for_each_bucket(OPTIMIZER, mg_zero_grads));
}

static PyObject *finish_grad_sync(PyObject *self, PyObject *Py_UNUSED(arg)) {
    return MG_NONE_RESULT(mg_sync_grads(OPTIMIZER));
}

static PyObject *set_is_last_micro_batch(PyObject *Py_UNUSED(self), PyObject *is_last) {
    mg_is_last_micro_batch = is_last == Py_True;
    Py_RETURN_NONE;
}

/* The value of a tensor of one element, whose reference this takes. Waits for the device. */
static PyObject *item_of(PyObject *tensor) {
    PyObject *number = tensor ? PyObject_CallMethod(tensor, "item", NULL) : NULL;
    Py_XDECREF(tensor);
    return number;
}

static mg_tensor *step(mg_optimizer *optimizer, PyObject *settings, double clip, PyObject *grad_scale) {
    const int n_groups = (int)PyTuple_GET_SIZE(settings);
    mg_param_group *groups = mg_calloc((size_t)n_groups, sizeof *groups);
    bool parsed = groups != NULL;
    for (int i = 0; parsed && i < n_groups; i++)
        parsed =
            PyArg_Parse(PyTuple_GET_ITEM(settings, i), "(ddddddp)", &groups[i].lr, &groups[i].weight_decay,
                        &groups[i].beta1, &groups[i].beta2, &groups[i].eps, &groups[i].momentum, &groups[i].nesterov);
    mg_tensor *norm = parsed ? mg_optimizer_step(optimizer, groups, n_groups, clip, mg_py_as_tensor(grad_scale)) : NULL;
    free(groups);
    return norm;
}

static PyObject *update(PyObject *self, PyObject *args) {
    double clip;
    PyObject *groups, *grad_scale;
    if (!PyArg_ParseTuple(args, "O!dO", &PyTuple_Type, &groups, &clip, &grad_scale))
        return NULL;
    PyObject *norm = item_of(MG_TENSOR_RESULT(step(OPTIMIZER, groups, clip, grad_scale)));
    OPTIMIZER->steps += norm && isfinite(PyFloat_AsDouble(norm));
    return norm;
}

static PyObject *begin_update(PyObject *self, PyObject *grad_scale) {
    return item_of(MG_TENSOR_RESULT(mg_begin_update(OPTIMIZER, mg_py_as_tensor(grad_scale))));
}

static PyObject *all_gather_weights(PyObject *self, PyObject *Py_UNUSED(arg)) {
    return MG_NONE_RESULT(mg_all_gather_updated_weights(OPTIMIZER));
}

static PyObject *set_muon_plan(PyObject *self, PyObject *args) {
    mg_destroy_muon(&OPTIMIZER->muon);
    PyObject *result = MG_NONE_RESULT(mg_py_parse_muon(args, OPTIMIZER));
    if (!result)
        mg_destroy_muon(&OPTIMIZER->muon);
    return result;
}

static PyObject *parameter_norm(PyObject *self, PyObject *Py_UNUSED(arg)) {
    return item_of(MG_TENSOR_RESULT(mg_parameter_norm(OPTIMIZER)));
}

static PyObject *count_nonzero_gradients(PyObject *self, PyObject *Py_UNUSED(arg)) {
    return item_of(MG_TENSOR_RESULT(mg_count_nonzero_gradients(OPTIMIZER)));
}

static PyMethodDef methods[] = {
    {"set_is_last_micro_batch", set_is_last_micro_batch, METH_O,
     "Say whether the next backward pass is the step's last, so that it may start reducing each layer's gradients."},
    {"finish_grad_sync", finish_grad_sync, METH_NOARGS,
     "Complete the reduction of all gradients, as a step does first."},
    {"zero_grad", zero_grad, METH_NOARGS, "Discard the gradients."},
    {"update", update, METH_VARARGS,
     "update(groups, clip, grad_scale): one step, with (lr, weight_decay, beta1, beta2, eps, momentum, nesterov) for "
     "each parameter group. "
     "Returns the gradient norm, and changes nothing if that is not finite."},
    {"begin_update", begin_update, METH_O,
     "begin_update(grad_scale): reduce the gradients and return their norm, for an update in Python."},
    {"all_gather_weights", all_gather_weights, METH_NOARGS, "End an update that wrote pieces of the master weights."},
    {"set_muon_plan", set_muon_plan, METH_VARARGS, "set_muon_plan(dtype, coefficients, tasks): see csrc/optim/muon.h."},
    {"parameter_norm", parameter_norm, METH_NOARGS, "The L2 norm of all trained parameters."},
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
         "Optimizer(buckets, world): clipping, each bucket's update rule, and the cast to 16 bits, in one pass."},
        {Py_tp_new, PyType_GenericNew},
        {Py_tp_init, init},
        {Py_tp_dealloc, dealloc},
        {Py_tp_methods, methods},
        {Py_tp_members, (PyMemberDef[]){{"steps", T_LONG, offsetof(optimizer_object, optimizer.steps)}, {0}}},
        {0},
    },
};
