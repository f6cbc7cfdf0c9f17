/* What attention, the MLP and the Mamba mixer share: each is a residual branch that ends in a row linear layer. */
#pragma once
#include "layer.h"

/* `sum` is NULL, or as in mg_linear_params. */
typedef mg_tensor *mg_branch_fn(PyObject *self, mg_tensor *x, const mg_batch *batch, mg_residual_sum *sum);

/* The parameters and ranks of a branch's last layer. */
int mg_py_branch_end(PyObject *linear, mg_residual_sum *sum, mg_linear_params *params, mg_tensor_parallel *tp);
/* The method add_to. */
PyObject *mg_py_add_branch(PyObject *self, PyObject *args, mg_branch_fn *run);
#define MG_ADD_TO_METHOD(function)                                                                                  \
    {                                                                                                               \
        "add_to", function, METH_VARARGS,                                                                           \
            "add_to(residual, alpha, x, batch): alpha * residual + forward(x, batch). On a GPU the last GEMM adds " \
            "them."                                                                                                 \
    }
