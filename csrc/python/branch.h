/* Attention, the MLP and the Mamba mixer are residual branches, each of which ends in a row-parallel linear layer. */
#pragma once
#include "layer.h"

/* Runs a branch. `sum` is NULL, or the residual that the last GEMM may add in its epilogue: see mg_linear_params. */
typedef mg_tensor *mg_branch_fn(PyObject *self, mg_tensor *x, const mg_batch *batch, mg_residual_sum *sum);

/* Reads the parameters and tensor-parallel settings of a branch's last linear layer. */
int mg_py_output_projection(PyObject *linear, mg_residual_sum *sum, mg_linear_params *params, mg_tensor_parallel *tp);
/* Implements a branch's method forward_add_residual. */
PyObject *mg_py_forward_add_residual(PyObject *self, PyObject *args, mg_branch_fn *run);
#define MG_FORWARD_ADD_RESIDUAL_METHOD(function)                                                                   \
    {                                                                                                              \
        "forward_add_residual", function, METH_VARARGS,                                                            \
            "forward_add_residual(residual, alpha, x, batch): alpha * residual + forward(x, batch). On a GPU the " \
            "last GEMM adds the residual in its epilogue."                                                         \
    }
