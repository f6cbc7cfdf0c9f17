/* The activation functions and gates that an MLP may have. activation.h has their formulas. */
#pragma once
#include "common.h"

#define MG_ACTIVATIONS(X) X(MG_GELU) X(MG_GELU_TANH) X(MG_SILU) X(MG_RELU) X(MG_SQUARED_RELU) X(MG_IDENTITY)
typedef enum { MG_ACTIVATIONS(MG_ENUM_MEMBER) } mg_activation;

/* Which half of a row a gated linear unit (SwiGLU, GeGLU) passes through the activation. */
#define MG_GATES(X) X(MG_UNGATED) X(MG_GATE_FIRST) X(MG_GATE_SECOND)
typedef enum { MG_GATES(MG_ENUM_MEMBER) } mg_gate;
