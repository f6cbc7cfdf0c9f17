/* The rotary tables that a model's layers share. */
#pragma once
#include "bindings.h"

#include "csrc/ops/attention.h"

typedef struct {
    PyObject ob_base;
    mg_rotary rotary;
} rotary_object;
