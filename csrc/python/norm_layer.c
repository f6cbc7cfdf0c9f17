/* LayerNorm and RMSNorm. */
#include "layer.h"

enum { WEIGHT, BIAS };

typedef struct {
    mg_layer base;
    float eps, gain_offset;
    char rms, finds_amax;
} norm_layer;

int mg_py_norm(PyObject *layer, mg_norm *norm) {
    if (!layer)
        return -1;
    const norm_layer *self = (norm_layer *)layer;
    *norm = (mg_norm){mg_py_tensor(mg_member(layer, WEIGHT)), NULL, self->rms, self->eps, self->gain_offset};
    norm->finds_amax = self->finds_amax && self->base.training;
    return norm->weight ? mg_py_optional(mg_member(layer, BIAS), &norm->bias) : -1;
}

static mg_tensor *normalize(PyObject *self, mg_tensor *x) {
    mg_norm norm;
    mg_tensor *passthrough;
    return mg_py_norm(self, &norm) < 0 ? NULL : mg_normalize(x, NULL, &norm, &passthrough);
}

static PyObject *forward(PyObject *self, PyObject *x) { return MG_TENSOR_RESULT(normalize(self, mg_py_tensor(x))); }

static PyObject *with_residual(PyObject *self, PyObject *x) {
    const mg_scope scope = mg_open_scope();
    mg_norm norm;
    mg_tensor *passthrough = NULL;
    PyObject *y = mg_py_wrap(mg_py_norm(self, &norm) < 0 ? NULL : mg_py_normalize(x, &norm, &passthrough));
    PyObject *result = y ? Py_BuildValue("NN", y, mg_py_wrap(passthrough)) : NULL;
    mg_close_scope(scope);
    return result;
}

static PyMemberDef members[] = {
    MG_OBJECT_MEMBER("weight", WEIGHT),
    MG_OBJECT_MEMBER("bias", BIAS),
    MG_VALUE_MEMBER(norm_layer, eps, T_FLOAT),
    MG_VALUE_MEMBER(norm_layer, gain_offset, T_FLOAT),
    MG_VALUE_MEMBER(norm_layer, rms, T_BOOL),
    MG_VALUE_MEMBER(norm_layer, finds_amax, T_BOOL),
    {0},
};
static PyMethodDef methods[] = {
    {"forward", forward, METH_O, "forward(x): normalizes each row."},
    {"with_residual", with_residual, METH_O,
     "with_residual(x): returns (norm(x), x). The forward kernel also does a lazy residual_add that made x, and the "
     "backward kernel adds the gradient of the second result."},
    {0},
};

PyType_Spec mg_norm_spec =
    MG_LAYER_TYPE_SPEC("Norm", norm_layer, "LayerNorm or RMSNorm over the last axis.", members, methods);
