/* Tensor's operators, elementwise functions and reductions. */
#include "tensor.h"

mg_value mg_py_value(PyObject *object) {
    if (PyErr_Occurred() || !(PyLong_Check(object) || PyFloat_Check(object)))
        return MG_T(mg_py_as_tensor(object));
    const mg_value_kind kind = PyBool_Check(object) ? MG_IS_BOOL : PyLong_Check(object) ? MG_IS_INT : MG_IS_FLOAT;
    const double number = PyFloat_AsDouble(object);
    return PyErr_Occurred() ? MG_T(NULL) : (mg_value){kind, NULL, number};
}

static PyObject *unary(mg_map_op op, PyObject *a) { return MG_TENSOR_RESULT(MG_MAP(op, mg_py_value(a))); }

static PyObject *binary(mg_map_op op, PyObject *a, PyObject *b) {
    return MG_TENSOR_RESULT(MG_MAP(op, mg_py_value(a), mg_py_value(b)));
}

/* Returns NotImplemented for an operand that is neither a number nor an array, as in `tensor == None`. */
static PyObject *operator(mg_map_op op, PyObject *a, PyObject *b) {
    PyObject *other = mg_py_is_tensor(a) ? b : a;
    if (!PyNumber_Check(other) && !PyList_Check(other) && !PyTuple_Check(other))
        Py_RETURN_NOTIMPLEMENTED;
    return binary(op, a, b);
}

PyObject *mg_py_add(PyObject *a, PyObject *b) { return operator(MG_ADD, a, b); }
PyObject *mg_py_subtract(PyObject *a, PyObject *b) { return operator(MG_SUB, a, b); }
PyObject *mg_py_multiply(PyObject *a, PyObject *b) { return operator(MG_MUL, a, b); }
PyObject *mg_py_divide(PyObject *a, PyObject *b) { return operator(MG_DIV, a, b); }
PyObject *mg_py_floor_divide(PyObject *a, PyObject *b) { return operator(MG_FLOOR_DIV, a, b); }
PyObject *mg_py_remainder(PyObject *a, PyObject *b) { return operator(MG_MOD, a, b); }
PyObject *mg_py_and(PyObject *a, PyObject *b) { return operator(MG_AND, a, b); }
PyObject *mg_py_or(PyObject *a, PyObject *b) { return operator(MG_OR, a, b); }
PyObject *mg_py_power(PyObject *a, PyObject *b, PyObject *Py_UNUSED(modulus)) { return operator(MG_POW, a, b); }
PyObject *mg_py_negative(PyObject *a) { return unary(MG_NEG, a); }
PyObject *mg_py_absolute(PyObject *a) { return unary(MG_ABS, a); }

PyObject *mg_py_matmul(PyObject *a, PyObject *b) {
    return MG_TENSOR_RESULT(mg_matmul(mg_py_as_tensor(a), mg_py_as_tensor(b)));
}

PyObject *mg_py_compare(PyObject *a, PyObject *b, int comparison) {
    static const mg_map_op ops[] = {
        [Py_LT] = MG_LT, [Py_LE] = MG_LE, [Py_EQ] = MG_EQ, [Py_NE] = MG_NE, [Py_GT] = MG_LT, [Py_GE] = MG_LE};
    const bool swapped = comparison == Py_GT || comparison == Py_GE;
    return operator(ops[comparison], swapped ? b : a, swapped ? a : b);
}

static mg_tensor *logical_not(mg_tensor *t) {
    if (t && t->dtype != MG_BOOL)
        return mg_fail(MG_ETYPE, "~ takes a bool tensor, not %s", mg_dtype_name(t->dtype));
    return MG_MAP(MG_EQ, MG_T(t), MG_F(0));
}

PyObject *mg_py_invert(PyObject *a) { return MG_TENSOR_RESULT(logical_not(mg_py_tensor(a))); }

#define UNARY(name, op) \
    static PyObject *name##_method(PyObject *self, PyObject *Py_UNUSED(arg)) { return unary(op, self); }
UNARY(abs, MG_ABS)
UNARY(exp, MG_EXP)
UNARY(log, MG_LOG)
UNARY(sqrt, MG_SQRT)
UNARY(tanh, MG_TANH)
UNARY(sigmoid, MG_SIGMOID)
UNARY(erf, MG_ERF)
UNARY(sin, MG_SIN)
UNARY(cos, MG_COS)

static PyObject *minimum(PyObject *self, PyObject *other) { return binary(MG_MINIMUM, self, other); }
static PyObject *maximum(PyObject *self, PyObject *other) { return binary(MG_MAXIMUM, self, other); }
static PyObject *power(PyObject *self, PyObject *other) { return binary(MG_POW, self, other); }

static mg_tensor *bounded(mg_map_op op, mg_tensor *t, PyObject *bound) {
    return bound == Py_None ? t : MG_MAP(op, MG_T(t), mg_py_value(bound));
}

static PyObject *clamp(PyObject *self, PyObject *args, PyObject *kwargs) {
    PyObject *low = Py_None, *high = Py_None;
    if (!MG_PARSE("|OO", MG_NAMES("min", "max"), &low, &high))
        return NULL;
    return MG_TENSOR_RESULT(bounded(MG_MINIMUM, bounded(MG_MAXIMUM, mg_py_tensor(self), low), high));
}

static PyObject *select_where(PyObject *condition, PyObject *a, PyObject *b) {
    return MG_TENSOR_RESULT(MG_MAP(MG_WHERE, mg_py_value(condition), mg_py_value(a), mg_py_value(b)));
}

static PyObject *where(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *condition, *a, *b;
    return PyArg_ParseTuple(args, "OOO", &condition, &a, &b) ? select_where(condition, a, b) : NULL;
}

static PyObject *masked_fill(PyObject *self, PyObject *args) {
    PyObject *mask, *value;
    return PyArg_ParseTuple(args, "OO", &mask, &value) ? select_where(mask, value, self) : NULL;
}

/* ---- Reductions ---- */

/* Converts `dim` (None for all axes, an integer, or a sequence) to a bit mask of axes. Negative on failure. */
static int axes_of(const mg_tensor *t, PyObject *dim) {
    if (!t || dim == Py_None)
        return t ? (1 << t->shape.ndim) - 1 : -1;
    mg_shape dims = {1};
    if (PyIndex_Check(dim))
        dims.dim[0] = PyLong_AsLong(dim);
    else if (!mg_py_shape(dim, &dims))
        return -1;
    int axes = 0;
    for (int i = 0; i < dims.ndim; i++) {
        const int axis = mg_py_axis(t, dims.dim[i]);
        if (axis < 0)
            return -1;
        axes |= 1 << axis;
    }
    return axes;
}

typedef enum { PLAIN, MEAN, ANY, ALL } reduction_form;

static mg_tensor *reduce(mg_reduce_op op, reduction_form form, mg_tensor *x, PyObject *dim, bool keepdim) {
    const int axes = axes_of(x, dim);
    if (axes < 0)
        return NULL;
    const bool reduces_all = axes == (1 << x->shape.ndim) - 1;
    if (op == MG_ARGMAX && !reduces_all && __builtin_popcount((unsigned)axes) != 1)
        return mg_fail(MG_EVALUE, "argmax takes one axis, or none");
    const bool is_test = form == ANY || form == ALL, sums_in_fp32 = op == MG_SUM && mg_is_float(x->dtype) && !is_test;
    mg_tensor *y = is_test        ? MG_MAP(form == ANY ? MG_NE : MG_EQ, MG_T(x), MG_F(0))
                   : sums_in_fp32 ? mg_cast(x, MG_F32)
                                  : x;
    mg_shape out_shape = {0};
    double count = 1;
    for (int axis = 0; axis < x->shape.ndim; axis++) {
        const bool is_reduced = axes >> axis & 1;
        y = is_reduced && !reduces_all ? mg_reduce(op, y, axis) : y;
        count *= is_reduced ? (double)x->shape.dim[axis] : 1;
        if (!is_reduced || keepdim)
            out_shape.dim[out_shape.ndim++] = is_reduced ? 1 : x->shape.dim[axis];
    }
    y = mg_reshape(reduces_all ? mg_reduce(op, y, -1) : y, out_shape);
    if (form != PLAIN)
        y = MG_MAP(form == MEAN ? MG_DIV : form == ANY ? MG_NE : MG_EQ, MG_T(y), MG_F(form == MEAN ? count : 0));
    return sums_in_fp32 ? mg_cast(y, x->dtype) : y;
}

#define REDUCTION(name, op, form)                                                    \
    static PyObject *name(PyObject *self, PyObject *args, PyObject *kwargs) {        \
        PyObject *dim = Py_None;                                                     \
        int keepdim = 0;                                                             \
        if (!MG_PARSE("|Op", MG_NAMES("dim", "keepdim"), &dim, &keepdim))            \
            return NULL;                                                             \
        return MG_TENSOR_RESULT(reduce(op, form, mg_py_tensor(self), dim, keepdim)); \
    }
REDUCTION(sum, MG_SUM, PLAIN)
REDUCTION(mean, MG_SUM, MEAN)
REDUCTION(any, MG_SUM, ANY)
REDUCTION(all, MG_SUM, ALL)
REDUCTION(amax, MG_MAX, PLAIN)
REDUCTION(amin, MG_MIN, PLAIN)
REDUCTION(argmax, MG_ARGMAX, PLAIN)

static PyObject *argsort(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *x;
    int descending;
    return PyArg_ParseTuple(args, "Op", &x, &descending) ? MG_TENSOR_RESULT(mg_argsort(mg_py_tensor(x), descending))
                                                         : NULL;
}

static PyObject *add_rows(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *table, *index, *rows;
    if (!PyArg_ParseTuple(args, "OOO", &table, &index, &rows))
        return NULL;
    return MG_TENSOR_RESULT(mg_add_rows(mg_py_tensor(table), mg_py_as_tensor(index), mg_py_tensor(rows)));
}

PyMethodDef mg_math_methods[] = {
    {"abs", abs_method, METH_NOARGS},
    {"exp", exp_method, METH_NOARGS},
    {"log", log_method, METH_NOARGS},
    {"sqrt", sqrt_method, METH_NOARGS},
    {"tanh", tanh_method, METH_NOARGS},
    {"sigmoid", sigmoid_method, METH_NOARGS},
    {"erf", erf_method, METH_NOARGS},
    {"sin", sin_method, METH_NOARGS},
    {"cos", cos_method, METH_NOARGS},
    {"pow", power, METH_O},
    {"minimum", minimum, METH_O},
    {"maximum", maximum, METH_O},
    {"matmul", mg_py_matmul, METH_O},
    {"clamp", MG_KEYWORDS(clamp)},
    {"masked_fill", masked_fill, METH_VARARGS, "A copy with `value` wherever the mask is true."},
    {"sum", MG_KEYWORDS(sum)},
    {"mean", MG_KEYWORDS(mean)},
    {"any", MG_KEYWORDS(any)},
    {"all", MG_KEYWORDS(all)},
    {"amax", MG_KEYWORDS(amax), "The largest elements along some axes."},
    {"amin", MG_KEYWORDS(amin), "The smallest elements along some axes."},
    {"argmax", MG_KEYWORDS(argmax)},
    {0},
};

PyMethodDef mg_math_functions[] = {
    {"where", where, METH_VARARGS, "where(condition, a, b): a where the condition holds, else b."},
    {"argsort", argsort, METH_VARARGS, "argsort(x, descending): the indices of a stable sort along the last axis."},
    {"add_rows", add_rows, METH_VARARGS, "add_rows(table, index, rows): a copy, with rows[i] added to row index[i]."},
    {0},
};
