/* Declarations shared by the files that implement Tensor. The first are its type slots. */
#pragma once
#include "bindings.h"

PyObject *mg_py_add(PyObject *a, PyObject *b);
PyObject *mg_py_subtract(PyObject *a, PyObject *b);
PyObject *mg_py_multiply(PyObject *a, PyObject *b);
PyObject *mg_py_divide(PyObject *a, PyObject *b);
PyObject *mg_py_floor_divide(PyObject *a, PyObject *b);
PyObject *mg_py_remainder(PyObject *a, PyObject *b);
PyObject *mg_py_and(PyObject *a, PyObject *b);
PyObject *mg_py_or(PyObject *a, PyObject *b);
PyObject *mg_py_matmul(PyObject *a, PyObject *b);
PyObject *mg_py_power(PyObject *a, PyObject *b, PyObject *modulus);
PyObject *mg_py_compare(PyObject *a, PyObject *b, int comparison);
PyObject *mg_py_negative(PyObject *a);
PyObject *mg_py_absolute(PyObject *a);
PyObject *mg_py_invert(PyObject *a);

PyObject *mg_py_get_item(PyObject *self, PyObject *key);
int mg_py_set_item(PyObject *self, PyObject *key, PyObject *value);

PyObject *mg_py_as_float(PyObject *self);
PyObject *mg_py_as_int(PyObject *self);
PyObject *mg_py_as_index(PyObject *self);
int mg_py_as_bool(PyObject *self);

/* Returns (the hooks of t's node, t's number among its outputs). A node without hooks takes `empty`. */
PyObject *mg_py_grad_hooks(mg_tensor *t, PyObject *empty);

/* A Tensor's value, borrowed from it; or NULL with the exception set. */
mg_tensor *mg_py_value_of(PyObject *self);
/* Releases a call's result, and returns 0 if there was one, else -1. */
static inline int mg_py_status(PyObject *result) {
    Py_XDECREF(result);
    return result ? 0 : -1;
}
PyObject *mg_py_copy(PyObject *self, PyObject *source);
/* A Tensor, a number or an array, as an operand. */
mg_value mg_py_value(PyObject *object);
/* Writes `value` into a view of the Tensor, without autograd. */
int mg_py_overwrite(mg_tensor *t, mg_strided_view view, mg_tensor *value);
