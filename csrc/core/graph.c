#include "graph.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

/* The input's elements [first, first + count) must be in [0, end). */
typedef struct index_check {
    struct index_check *next;
    int64_t first, count, end;
    char what[32];
} index_check;

struct mg_graph {
    void *executable;
    mg_tensor *input, *output;
    index_check *checks;
    uint64_t generation;  /* the device's, when the capture began */
    size_t pooled_blocks; /* and the allocator's */
};

static mg_graph *capturing;

bool mg_can_capture(const mg_device *device) {
    return device->kernels->begin_capture && device->kernels == device->allocator.kernels;
}

mg_graph *mg_begin_capture(mg_tensor *input) {
    if (!input)
        return NULL;
    mg_device *device = mg_device_of(input);
    if (input->dtype != MG_I32)
        return mg_fail(MG_ETYPE, "a CUDA graph's input is %s, expected int32", mg_dtype_name(input->dtype));
    if (capturing || !mg_can_capture(device))
        return mg_fail(MG_ESTATE, "a CUDA graph needs a GPU on which no capture and no profile is running");
    mg_graph *graph = mg_calloc(1, sizeof *graph);
    if (!graph || device->kernels->begin_capture() < 0) {
        free(graph);
        return NULL;
    }
    *graph = (mg_graph){.input = mg_retain(input),
                        .generation = device->graph_generation,
                        .pooled_blocks = device->allocator.pooled_blocks};
    device->allocator.is_capturing = true;
    device->allocator.graphs++;
    return capturing = graph;
}

int mg_end_capture(mg_graph *graph, mg_tensor *output) {
    mg_device *device = mg_device_of(graph->input);
    capturing = NULL;
    device->allocator.is_capturing = false;
    graph->output = mg_retain(output);
    if (device->kernels->end_capture(output ? &graph->executable : NULL) < 0 || !output)
        return -1;
    /* Such a tensor has no values yet, and other graphs would overwrite it. */
    if (device->allocator.pooled_blocks > graph->pooled_blocks + output->storage->block->is_pooled)
        return mg_refuse(MG_ESTATE, "a tensor that was made during the capture of a CUDA graph outlives it");
    return 0;
}

void mg_destroy_graph(mg_graph *graph) {
    if (!graph)
        return;
    mg_device *device = mg_device_of(graph->input);
    if (graph->executable)
        device->kernels->destroy_graph(graph->executable);
    for (index_check *check; (check = graph->checks); free(check))
        graph->checks = check->next;
    device->allocator.graphs--;
    mg_release(graph->output);
    mg_release(graph->input);
    free(graph);
}

bool mg_is_stale(const mg_graph *graph) { return graph->generation != mg_device_of(graph->input)->graph_generation; }

static int check_indices(const index_check *check, const mg_tensor *values) {
    if (check->first + check->count > mg_numel(values))
        return mg_refuse(MG_EVALUE, "a CUDA graph was given too few values for each %s", check->what);
    const int32_t *index = mg_data_at(values, check->first);
    for (int64_t i = 0; i < check->count; i++)
        if (index[i] < 0 || index[i] >= check->end)
            return mg_refuse(MG_EINDEX, "%s %d at position %" PRId64 " is outside [0, %" PRId64 ")", check->what,
                             index[i], i, check->end);
    return 0;
}

mg_tensor *mg_launch_graph(mg_graph *graph, const mg_tensor *values) {
    if (!values)
        return NULL;
    if (mg_is_stale(graph))
        return mg_fail(MG_ESTATE, "a tensor that this CUDA graph may use has been freed or has moved");
    if (values->dtype != MG_I32 || mg_device_of(values) != &mg_cpu || mg_numel(values) > mg_numel(graph->input))
        return mg_fail(MG_EVALUE, "a CUDA graph takes up to %" PRId64 " int32 values on the host",
                       mg_numel(graph->input));
    for (const index_check *check = graph->checks; check; check = check->next)
        if (check_indices(check, values) < 0)
            return NULL;
    const mg_kernels *kernels = mg_kernels_of(graph->input);
    if (kernels->upload(mg_data(graph->input), mg_data(values), mg_bytes(values)) < 0 ||
        kernels->launch_graph(graph->executable) < 0)
        return NULL;
    return mg_detach(graph->output);
}

bool mg_is_graph_input(const mg_tensor *t) { return capturing && t && t->storage == capturing->input->storage; }

mg_tensor *mg_check_at_launch(const char *what, mg_tensor *index, int64_t end) {
    index_check *check = mg_calloc(1, sizeof *check);
    if (!check)
        return NULL;
    const int64_t first = (index->offset - capturing->input->offset) / mg_dtype_size(MG_I32);
    *check = (index_check){capturing->checks, first, mg_numel(index), end};
    snprintf(check->what, sizeof check->what, "%s", what);
    capturing->checks = check;
    return index;
}
