/* The bindings of expert parallelism's all-to-alls. */
#include "bindings.h"

#include "csrc/ops/dispatch.h"

static PyObject *sort_by_rank(PyObject *Py_UNUSED(module), PyObject *destinations) {
    const mg_scope scope = mg_open_scope();
    mg_dispatch_plan plan = {0};
    mg_tensor *offsets = mg_sort_by_rank(mg_py_tensor(destinations), &plan);
    PyObject *result = offsets
                           ? Py_BuildValue("NNN", mg_py_wrap(plan.rows), mg_py_wrap(plan.tokens), mg_py_wrap(offsets))
                           : mg_py_raise();
    mg_close_scope(scope);
    return result;
}

static PyObject *exchange(PyObject *args, mg_tensor *(*op)(mg_tensor *, const mg_dispatch_plan *)) {
    PyObject *x, *rows, *tokens, *counts;
    const mg_group *group;
    if (!PyArg_ParseTuple(args, "OO&OOO", &x, mg_py_group, &group, &rows, &tokens, &counts))
        return NULL;
    return MG_TENSOR_RESULT(op(
        mg_py_tensor(x), &(mg_dispatch_plan){group, mg_py_tensor(rows), mg_py_tensor(tokens), mg_py_tensor(counts)}));
}

static PyObject *dispatch(PyObject *Py_UNUSED(module), PyObject *args) { return exchange(args, mg_dispatch); }
static PyObject *combine(PyObject *Py_UNUSED(module), PyObject *args) { return exchange(args, mg_combine); }

PyMethodDef mg_dispatch_functions[] = {
    {"sort_by_rank", sort_by_rank, METH_O,
     "sort_by_rank(destinations): the rows, tokens and offsets of a dispatch. csrc/ops/dispatch.h describes them."},
    {"dispatch", dispatch, METH_VARARGS,
     "dispatch(x, group, rows, tokens, counts): sends each token's row to its ranks, and returns the rows received."},
    {"combine", combine, METH_VARARGS,
     "combine(y, group, rows, tokens, counts): sends the received rows' results back, and returns each token's sum."},
    {0},
};
