/* Tensor's in-place ops. Autograd does not record them. */
#include "tensor.h"

int mg_py_overwrite(mg_tensor *t, mg_strided_view view, mg_tensor *value) {
    if (!t || !value)
        return -1;
    if ((t->node && !mg_leaf_of(t)) || (value->node && mg_grad_enabled() && !t->node))
        return mg_refuse(MG_ESTATE, "a write in place has no gradient: use megac.where or megac.cat, or detach()");
    t->storage->version++;
    return mg_write_view(t, view, value);
}

static PyObject *self_if(PyObject *self, PyObject *result) { return mg_py_status(result) < 0 ? NULL : Py_NewRef(self); }

PyObject *mg_py_copy(PyObject *self, PyObject *source) {
    mg_tensor *t = mg_py_value_of(self);
    return t ? self_if(self, MG_NONE_RESULT(mg_py_overwrite(t, mg_contiguous_view(t->shape), mg_py_as_tensor(source))))
             : NULL;
}

static PyObject *zero_(PyObject *self, PyObject *Py_UNUSED(arg)) { return mg_py_copy(self, Py_False); }

static PyObject *random_fill(PyObject *self, bool normal, float shift, float scale) {
    mg_tensor *t = mg_py_value_of(self);
    if (mg_expect_float("a random fill", "the tensor", t) < 0)
        return mg_py_raise();
    return self_if(self,
                   MG_NONE_RESULT(mg_py_overwrite(t, mg_contiguous_view(t->shape),
                                                  mg_random_tensor(mg_device_of(t), t->shape, normal, shift, scale))));
}

static PyObject *normal_(PyObject *self, PyObject *args, PyObject *kwargs) {
    float mean = 0, std = 1;
    return MG_PARSE("|ff", MG_NAMES("mean", "std"), &mean, &std) ? random_fill(self, true, mean, std) : NULL;
}

static PyObject *uniform_(PyObject *self, PyObject *args, PyObject *kwargs) {
    float low = 0, high = 1;
    return MG_PARSE("|ff", MG_NAMES("a", "b"), &low, &high) ? random_fill(self, false, low, high - low) : NULL;
}

PyMethodDef mg_write_methods[] = {
    {"copy_", mg_py_copy, METH_O, "Overwrite the elements, and their master weights in an optimizer."},
    {"fill_", mg_py_copy, METH_O},
    {"zero_", zero_, METH_NOARGS},
    {"normal_", MG_KEYWORDS(normal_)},
    {"uniform_", MG_KEYWORDS(uniform_)},
    {0},
};
