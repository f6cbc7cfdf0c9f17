/* CUDA graphs: the kernels of a function are captured once, and then launched together, any number of times.
 *
 * A graph freezes its kernels' arguments. So what changes between launches must be in one tensor on the device, the
 * graph's input, which is uploaded before each launch. Any other upload, and any download or wait, is refused during
 * the capture. The tensors that the function allocates come from the allocator's graph pool. */
#pragma once
#include "tensor.h"

typedef struct mg_graph mg_graph;

/* Whether the device has graphs, and no profile is running, which needs an event around each kernel. */
bool mg_can_capture(const mg_device *device);
/* Until mg_end_capture, the kernels of the input's device go into the graph, and do not run. `input` is int32. */
mg_graph *mg_begin_capture(mg_tensor *input);
/* `output` is the only tensor of the capture that may still exist. If it is NULL, this only ends the capture. */
int mg_end_capture(mg_graph *graph, mg_tensor *output);
void mg_destroy_graph(mg_graph *graph);

/* A graph is stale once a tensor that some graph reads or writes has been freed or has moved. */
bool mg_is_stale(const mg_graph *graph);
/* Uploads `values` to the start of the input and launches the graph, which must not be stale. Returns its output. All
 * graphs share their memory, so that is valid only until any graph is launched. */
mg_tensor *mg_launch_graph(mg_graph *graph, const mg_tensor *values);

/* Whether t is a view of the input of the graph that is being captured. */
bool mg_is_graph_input(const mg_tensor *t);
/* The counterpart of mg_checked_indices for such a view, which it returns. Each launch then does the check. */
mg_tensor *mg_check_at_launch(const char *what, mg_tensor *index, int64_t end);
