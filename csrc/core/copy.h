/* Copies, fills and additions outside the autograd graph, which autograd itself needs, and the launcher of all
 * elementwise ops. */
#pragma once
#include "tensor.h"

/* Describes t as a kernel operand of this shape, to which it must broadcast. */
mg_operand mg_operand_of(const mg_tensor *t, mg_shape shape);
/* Merges the axes that can be merged, and runs the kernel unless there is nothing to do. */
int mg_launch_map(mg_device *device, mg_map_op op, bool integer, mg_shape shape, mg_operand out, const mg_operand *in);

int mg_fill(mg_tensor *t, double value);
mg_tensor *mg_full(mg_device *device, mg_dtype dtype, mg_shape shape, double value);
/* to = from, and to += from. `from` broadcasts, is converted, and may be on another device. */
int mg_copy_into(mg_tensor *to, mg_tensor *from);
int mg_add_into(mg_tensor *to, mg_tensor *from);
mg_tensor *mg_copy_as(mg_tensor *t, mg_dtype dtype);
/* These return t itself if it already has the dtype, or may be overwritten; else a copy. */
mg_tensor *mg_as_dtype(mg_tensor *t, mg_dtype dtype);
mg_tensor *mg_writable(mg_tensor *t);
