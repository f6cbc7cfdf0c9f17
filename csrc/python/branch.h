/* What attention, the MLP and the Mamba mixer share: each is a residual branch that ends in a row linear layer. */
#pragma once
#include "layer.h"

/* `sum` is NULL, or as in mg_linear_params. */
typedef mg_tensor *mg_branch_fn(PyObject *self, mg_tensor *x, const mg_batch *batch, mg_residual_sum *sum);

/* The parameters and ranks of a branch's last layer. */
int mg_py_output_projection(PyObject *linear, mg_residual_sum *sum, mg_linear_params *params, mg_tensor_parallel *tp);
/* The method forward_add_residual. */
PyObject *mg_py_forward_add_residual(PyObject *self, PyObject *args, mg_branch_fn *run);
#define MG_FORWARD_ADD_RESIDUAL_METHOD(function)                                                                   \
    {                                                                                                              \
        "forward_add_residual", function, METH_VARARGS,                                                            \
            "forward_add_residual(residual, alpha, x, batch): alpha * residual + forward(x, batch). On a GPU the " \
            "last GEMM adds "                                                                                      \
            "them."                                                                                                \
    }
