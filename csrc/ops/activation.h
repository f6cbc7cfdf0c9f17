#pragma once
#include "fused.h"

/* function(x), or with a gate, function(one half of each row) times the other half. */
mg_tensor *mg_activate(mg_tensor *x, mg_activation function, mg_gate gate);
