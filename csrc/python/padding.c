/* The ops of megac.padding. */
#include "bindings.h"

static PyObject *unpad(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *x, *indices;
    if (!PyArg_ParseTuple(args, "OO", &x, &indices))
        return NULL;
    return MG_TENSOR_RESULT(mg_unpad(mg_py_as_tensor(x), mg_py_as_tensor(indices)));
}

static PyObject *repad(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *x, *indices;
    long samples, columns;
    if (!PyArg_ParseTuple(args, "OOll", &x, &indices, &samples, &columns))
        return NULL;
    return MG_TENSOR_RESULT(mg_repad(mg_py_as_tensor(x), mg_py_as_tensor(indices), samples, columns));
}

PyMethodDef mg_padding_functions[] = {
    {"unpad", unpad, METH_VARARGS, "unpad(x, indices): gathers [tokens, ...] from the flattened [b, s, ...]."},
    {"repad", repad, METH_VARARGS, "repad(x, indices, b, s): scatters [tokens, ...] into a zeroed [b * s, ...]."},
    {0},
};
