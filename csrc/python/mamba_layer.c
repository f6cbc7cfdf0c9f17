/* The Mamba-2 mixer with its two projections. */
#include "layer.h"

#include "csrc/ops/mamba.h"

enum { IN_PROJ, CONV, DT_BIAS, A_LOG, SKIP, NORM, OUT_PROJ, CONV_STATES, SCAN_STATES, SLOTS };

typedef struct {
    mg_layer base;
    int heads, head_size, groups, state_size, norm_groups;
    float dt_min, dt_max, eps;
} mixer_layer;

static mg_tensor *sublayer_parameter(PyObject *self, int member, const char *name) {
    if (PyErr_Occurred())
        return NULL;
    PyObject *object = PyObject_GetAttrString(mg_has_member(self, member) ? mg_member(self, member) : Py_None, name);
    mg_tensor *t = object ? mg_py_tensor(object) : NULL;
    Py_XDECREF(object);
    return t;
}

static mg_tensor *scan(PyObject *self, mg_tensor *projected, const mg_batch *batch, mg_tensor **passthrough) {
    const mixer_layer *layer = (mixer_layer *)self;
    const mg_scan_settings settings = {layer->heads,      layer->head_size, layer->groups,
                                       layer->state_size, layer->dt_min,    layer->dt_max};
    mg_scan_weights w;
    if (!projected || !batch || !(w.conv_weight = sublayer_parameter(self, CONV, "weight")) ||
        !(w.conv_bias = sublayer_parameter(self, CONV, "bias")) ||
        !(w.dt_bias = mg_py_tensor(mg_member(self, DT_BIAS))) || !(w.a_log = mg_py_tensor(mg_member(self, A_LOG))) ||
        !(w.skip = mg_py_tensor(mg_member(self, SKIP))))
        return NULL;
    if (!mg_has_member(self, SLOTS))
        return mg_mamba_scan(projected, settings, &w, batch, NULL, passthrough);
    mg_ssm_cache cache;
    if (!(cache.conv_states = mg_py_tensor(mg_member(self, CONV_STATES))) ||
        !(cache.states = mg_py_tensor(mg_member(self, SCAN_STATES))) ||
        !(cache.slots = mg_py_as_tensor(mg_member(self, SLOTS))))
        return NULL;
    return mg_mamba_scan(projected, settings, &w, batch, &cache, passthrough);
}

static mg_tensor *run_mixer(PyObject *self, mg_tensor *x, const mg_batch *batch, mg_residual_sum *sum) {
    const mixer_layer *layer = (mixer_layer *)self;
    PyObject *out_proj = x && batch ? mg_typed_member(self, OUT_PROJ, MG_ROW_LINEAR_TYPE) : NULL;
    mg_linear_params params;
    mg_tensor_parallel tp;
    if (mg_py_output_projection(out_proj, batch, sum, &params, &tp) < 0)
        return NULL;
    mg_tensor *projected = mg_py_column_linear(mg_typed_member(self, IN_PROJ, MG_COLUMN_LINEAR_TYPE), x, batch);
    mg_tensor *passthrough = NULL, *y = scan(self, projected, batch, &passthrough);
    mg_tensor *norm_weight = y ? sublayer_parameter(self, NORM, "weight") : NULL;
    return mg_leave_tp_region(mg_gated_norm_linear(y, passthrough, norm_weight, layer->norm_groups, layer->eps, params),
                              tp);
}

static PyObject *forward(PyObject *self, PyObject *args) {
    PyObject *x, *batch;
    if (!PyArg_ParseTuple(args, "OO", &x, &batch))
        return NULL;
    return MG_TENSOR_RESULT(run_mixer(self, mg_py_tensor(x), mg_py_batch(batch), NULL));
}

static PyObject *forward_add_residual(PyObject *self, PyObject *args) {
    return mg_py_forward_add_residual(self, args, run_mixer);
}

static PyObject *scan_method(PyObject *self, PyObject *args) {
    PyObject *projected, *batch;
    mg_tensor *passthrough;
    if (!PyArg_ParseTuple(args, "OO", &projected, &batch))
        return NULL;
    return MG_TENSOR_RESULT(scan(self, mg_py_tensor(projected), mg_py_batch(batch), &passthrough));
}

static PyMemberDef members[] = {
    MG_OBJECT_MEMBER("in_proj", IN_PROJ),
    MG_OBJECT_MEMBER("conv1d", CONV),
    MG_OBJECT_MEMBER("dt_bias", DT_BIAS),
    MG_OBJECT_MEMBER("A_log", A_LOG),
    MG_OBJECT_MEMBER("D", SKIP),
    MG_OBJECT_MEMBER("norm", NORM),
    MG_OBJECT_MEMBER("out_proj", OUT_PROJ),
    MG_OBJECT_MEMBER("conv_states", CONV_STATES),
    MG_OBJECT_MEMBER("scan_states", SCAN_STATES),
    MG_OBJECT_MEMBER("slots", SLOTS),
    MG_VALUE_MEMBER(mixer_layer, heads, T_INT),
    MG_VALUE_MEMBER(mixer_layer, head_size, T_INT),
    MG_VALUE_MEMBER(mixer_layer, groups, T_INT),
    MG_VALUE_MEMBER(mixer_layer, state_size, T_INT),
    MG_VALUE_MEMBER(mixer_layer, norm_groups, T_INT),
    MG_VALUE_MEMBER(mixer_layer, dt_min, T_FLOAT),
    MG_VALUE_MEMBER(mixer_layer, dt_max, T_FLOAT),
    MG_VALUE_MEMBER(mixer_layer, eps, T_FLOAT),
    {0},
};
static PyMethodDef methods[] = {
    {"forward", forward, METH_VARARGS,
     "forward(x, batch), with x [tokens, hidden]. While `slots` is set, sequence i of the batch continues from row "
     "slots[i] of conv_states and scan_states, and updates it."},
    MG_FORWARD_ADD_RESIDUAL_METHOD(forward_add_residual),
    {"_scan", scan_method, METH_VARARGS, "_scan(projected, batch): the convolution and the scan, without the gate."},
    {0},
};

PyType_Spec mg_mixer_spec = MG_LAYER_TYPE_SPEC("Mixer", mixer_layer, "The Mamba-2 mixer.", members, methods);
