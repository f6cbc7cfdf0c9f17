/* The FP8State type. */
#include "layer.h"

#include "csrc/optim/fp8_gather.h"

typedef struct {
    PyObject ob_base;
    mg_fp8_state *state;
} fp8_object;
#define STATE (((fp8_object *)self)->state)

static PyObject *new_state(PyTypeObject *type, PyObject *Py_UNUSED(args), PyObject *Py_UNUSED(kwargs)) {
    PyObject *self = type->tp_alloc(type, 0);
    if (self && !(STATE = mg_retain_fp8(mg_calloc(1, sizeof *STATE)))) {
        Py_DECREF(self);
        return mg_py_raise();
    }
    return self;
}

static int init(PyObject *self, PyObject *args, PyObject *kwargs) {
    int blockwise, hybrid, wgrad;
    if (!MG_PARSE("ppp", MG_NAMES("blockwise", "hybrid", "wgrad"), &blockwise, &hybrid, &wgrad))
        return -1;
    mg_fp8_state *state = mg_calloc(1, sizeof *state); /* a new one, since a graph may hold the old */
    if (!state) {
        mg_py_raise();
        return -1;
    }
    *state = (mg_fp8_state){.refs = 1, .blockwise = blockwise, .hybrid = hybrid, .wgrad = wgrad};
    mg_release_fp8(STATE);
    STATE = state;
    return 0;
}

static void dealloc(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    mg_release_fp8(STATE);
    type->tp_free(self);
    Py_DECREF(type);
}

static int hold_scales(mg_fp8_state *state, PyObject *amax_object, PyObject *scales_object) {
    mg_tensor *amax = mg_py_tensor(amax_object), *scales;
    if (!amax || mg_py_optional(scales_object, &scales) < 0)
        return -1;
    if (state->blockwise || amax->dtype != MG_F32)
        return mg_refuse(MG_EVALUE, "set_scales: expected float32 tensors, and a recipe without blocks");
    if (mg_expect("set_scales", "the amax", amax, MG_SHAPE(MG_FP8_ROLES), amax) < 0 ||
        (scales && mg_expect("set_scales", "the scales", scales, amax->shape, amax) < 0))
        return -1;
    mg_hold(&state->amax, amax);
    mg_hold(&state->scales, scales);
    mg_drop_fp8_weight(state);
    return 0;
}

static PyObject *set_scales(PyObject *self, PyObject *args) {
    PyObject *amax, *scales;
    return PyArg_ParseTuple(args, "OO", &amax, &scales) ? MG_NONE_RESULT(hold_scales(STATE, amax, scales)) : NULL;
}

PyType_Spec mg_fp8_state_spec = {
    "megac._C.FP8State",
    sizeof(fp8_object),
    0,
    MG_TYPE_FLAGS,
    (PyType_Slot[]){
        {Py_tp_doc, "FP8State(blockwise, hybrid, wgrad): the recipe of one weight's GEMMs, and the weight's cast."},
        {Py_tp_new, new_state},
        {Py_tp_init, init},
        {Py_tp_dealloc, dealloc},
        {Py_tp_methods,
         (PyMethodDef[]){
             {"set_scales", set_scales, METH_VARARGS,
              "set_scales(amax, scales): for delayed scaling, two tensors [X, W, dY]. Casts record their amaxes in the "
              "first, and use the second unless it is None. Call it again after changing the scales."},
             {0},
         }},
        {0},
    },
};

mg_fp8_state *mg_py_fp8_state(PyObject *self) { return STATE; }

int mg_py_active_fp8(PyObject *self, bool training, const mg_tensor *weight, mg_fp8_state **state) {
    *state = NULL;
    if (!self || self == Py_None)
        return mg_check_exact_weight(weight);
    if (!PyObject_TypeCheck(self, mg_py->types[MG_FP8_STATE_TYPE]))
        return mg_refuse(MG_ETYPE, "a layer's FP8 state is a %s, expected an FP8State", Py_TYPE(self)->tp_name);
    const mg_bucket *bucket = weight->storage->bucket;
    STATE->caches_weight = !bucket || bucket->zero_stage < 3;
    if (training) {
        *state = STATE;
        return 0;
    }
    if (mg_check_exact_weight(weight) < 0)
        return -1;
    mg_drop_fp8_weight(STATE);
    return 0;
}

int mg_py_fp8(PyObject *layer, int index, const mg_tensor *weight, mg_fp8_state **state) {
    return mg_py_active_fp8(mg_member(layer, index), ((mg_layer *)layer)->training, weight, state);
}

static PyObject *why_no_fp8(PyObject *Py_UNUSED(module), PyObject *args) {
    mg_device *device = mg_default_device;
    int blockwise;
    return PyArg_ParseTuple(args, "O&p", mg_py_device, &device, &blockwise)
               ? Py_BuildValue("z", mg_why_no_fp8(device, blockwise))
               : NULL;
}

PyMethodDef mg_fp8_functions[] = {
    {"why_no_fp8", why_no_fp8, METH_VARARGS,
     "why_no_fp8(device, blockwise): why the device cannot run such FP8 GEMMs, or None if it can."},
    {0},
};
