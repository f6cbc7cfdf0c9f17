/* What the bindings of csrc/optim share. */
#pragma once
#include "bindings.h"
#include "csrc/optim/optimizer.h"

/* A converter for "O&". Unlike mg_py_tensor, it accepts a parameter whose memory ZeRO-3 has freed. */
int mg_py_parameter(PyObject *object, void *tensor);
/* Fills in the optimizer's zeroed `muon` from (dtype, coefficients, tasks). After a failure the caller destroys it. */
int mg_py_parse_muon(PyObject *args, mg_optimizer *optimizer);
