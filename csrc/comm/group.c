#include "group.h"

#include <stdlib.h>
#include <string.h>

#include "status.h"

/* Evaluates a call into the backend, with the flag set that shows the launcher that this rank waits for others. */
#define WAITING(call)                                            \
    __extension__({                                              \
        const bool was_waiting = mg_comm_flags[MG_HOST_WAITING]; \
        mg_comm_flags[MG_HOST_WAITING] = true;                   \
        const __auto_type result = (call);                       \
        mg_comm_flags[MG_HOST_WAITING] = was_waiting;            \
        result;                                                  \
    })

/* ---- Creating groups ---- */

/* One allocation holds the group, its ranks, its colors and its name. */
static mg_group *new_group(int size, int color_count, const char *name, double timeout) {
    const size_t name_bytes = strlen(name) + 1;
    mg_group *group = mg_calloc(1, sizeof *group + (size + color_count) * sizeof(int) + name_bytes);
    if (!group)
        return NULL;
    *group = (mg_group){.size = size, .ranks = (int *)(group + 1), .timeout = timeout};
    group->colors = group->ranks + size;
    group->name = memcpy(group->colors + color_count, name, name_bytes);
    return group;
}

mg_group *mg_world_group(mg_communicator *communicator, double timeout) {
    mg_group *world = new_group(communicator ? communicator->size : 1, 0, "world", timeout);
    if (!world || !communicator || communicator->size == 1)
        return world;
    world->communicator = communicator;
    world->rank = communicator->rank;
    for (int rank = 0; rank < world->size; rank++)
        world->ranks[rank] = rank;
    return world;
}

static int count_color(const int *colors, int length, int color) {
    int count = 0;
    for (int i = 0; i < length; i++)
        count += colors[i] == color;
    return count;
}

/* Takes linear time if the colors rise, as those of a large world's groups of one rank do. */
static bool all_differ(const int *colors, int length) {
    for (int i = 1, largest = colors[0]; i < length; i++) {
        if (colors[i] <= largest && count_color(colors, i, colors[i]))
            return false;
        largest = mg_max(largest, colors[i]);
    }
    return true;
}

mg_group *mg_split_group(mg_group *parent, const int *colors, const char *name) {
    const size_t color_bytes = parent->size * sizeof *colors;
    for (mg_group *child = parent->first_child; child; child = child->next_sibling)
        if (!memcmp(child->colors, colors, color_bytes) && !strcmp(child->name, name))
            return child;
    /* Splitting is a collective, so a rank that ends up alone takes part too, unless all of them do. */
    mg_communicator *communicator = NULL;
    if (!all_differ(colors, parent->size) &&
        !(communicator = WAITING(parent->communicator->split(parent->communicator, colors, name, parent->timeout))))
        return NULL;
    const int color = colors[parent->rank];
    mg_group *group = new_group(count_color(colors, parent->size, color), parent->size, name, parent->timeout);
    if (!group)
        return NULL;
    group->communicator = group->size > 1 ? communicator : NULL;
    group->rank = count_color(colors, parent->rank, color);
    for (int i = 0, found = 0; i < parent->size; i++)
        if (colors[i] == color)
            group->ranks[found++] = parent->ranks[i];
    memcpy(group->colors, colors, color_bytes);
    group->next_sibling = parent->first_child;
    return parent->first_child = group;
}

mg_group *mg_host_group(mg_group *group) {
    if (!group->communicator || !group->communicator->on_gpu)
        return group;
    if (!group->host_group) {
        mg_communicator *communicator =
            WAITING(group->communicator->split_for_host(group->communicator, group->timeout));
        mg_group *host = communicator ? new_group(group->size, 0, group->name, 0) : NULL;
        if (!host)
            return NULL;
        host->communicator = communicator;
        host->rank = group->rank;
        memcpy(host->ranks, group->ranks, group->size * sizeof *group->ranks);
        group->host_group = host;
    }
    group->host_group->timeout = group->timeout;
    return group->host_group;
}

void mg_set_timeouts(mg_group *group, double timeout) {
    group->timeout = timeout;
    for (mg_group *child = group->first_child; child; child = child->next_sibling)
        mg_set_timeouts(child, timeout);
}

/* ---- Transfers ---- */

static bool overlap(const mg_tensor *a, const mg_tensor *b) {
    const uintptr_t a_start = (uintptr_t)mg_data(a), b_start = (uintptr_t)mg_data(b);
    return a_start < b_start + mg_numel(b) * mg_dtype_size(b->dtype) &&
           b_start < a_start + mg_numel(a) * mg_dtype_size(a->dtype);
}

static int check_transfer(const mg_group *group, mg_collective kind, const mg_tensor *out, const mg_tensor *in,
                          int peer) {
    const int size = mg_group_size(group);
    const bool is_point_to_point = kind == MG_SEND || kind == MG_RECV;
    if (peer < 0 || peer >= size || (is_point_to_point && peer == mg_group_rank(group)))
        return mg_refuse(MG_EVALUE, "rank %d of a group of %d has no peer %d", mg_group_rank(group), size, peer);
    if (is_point_to_point)
        return 0;
    if (mg_numel(in) * mg_output_chunks(kind, size) != mg_numel(out) * mg_input_chunks(kind, size) ||
        mg_numel(in) % mg_input_chunks(kind, size) || in->dtype != out->dtype || (kind == MG_BROADCAST && in != out))
        return mg_refuse(MG_EVALUE, "a collective of %d ranks cannot turn %s %s into %s %s", size,
                         mg_dtype_name(in->dtype), mg_shape_str(in->shape).text, mg_dtype_name(out->dtype),
                         mg_shape_str(out->shape).text);
    if (kind == MG_ALL_TO_ALL && overlap(in, out))
        return mg_refuse(MG_EVALUE, "the input and the output of an all-to-all must not overlap");
    return 0;
}

static mg_dtype communication_dtype(const mg_communicator *communicator, mg_collective kind, mg_dtype dtype) {
    if (kind != MG_ALL_REDUCE_SUM && kind != MG_ALL_REDUCE_MAX && kind != MG_REDUCE_SCATTER)
        return dtype;
    return dtype == MG_BOOL ? MG_I32 : mg_is_float(dtype) && !communicator->reduces_16_bits ? MG_F32 : dtype;
}

/* `transfer` comes without its buffers. */
static int start_transfer(mg_request *request, const mg_group *group, mg_transfer transfer, mg_tensor *out,
                          mg_tensor *in) {
    mg_communicator *communicator = group->communicator;
    mg_device *device = communicator->on_gpu ? &mg_cuda : &mg_cpu;
    const mg_dtype dtype = communication_dtype(communicator, transfer.kind, transfer.dtype);
    mg_tensor *from = in ? mg_to_device(mg_as_dtype(in, dtype), device) : NULL, *to = out == in ? from : out;
    if (to && (to->dtype != dtype || mg_device_of(to) != device))
        to = mg_empty(device, dtype, out->shape);
    if ((in && !from) || (out && !to))
        return -1;
    transfer.dtype = mg_is_fp8(dtype) ? MG_BOOL : dtype; /* backends know FP8 only as bytes */
    transfer.in = mg_data(from);
    transfer.out = mg_data(to);
    void *handle = WAITING(communicator->start(communicator, &transfer, group->timeout));
    if (handle)
        *request = (mg_request){group, handle, mg_retain(from), mg_retain(to), to == out ? NULL : mg_retain(out)};
    return handle ? 0 : -1;
}

int mg_comm_start(mg_request *request, const mg_group *group, mg_collective kind, mg_tensor *out, mg_tensor *in,
                  int peer) {
    if ((!out && kind != MG_SEND) || (!in && kind != MG_RECV) || check_transfer(group, kind, out, in, peer) < 0)
        return -1;
    const mg_tensor *either = in ? in : out;
    const int64_t count = mg_numel(either) / mg_input_chunks(kind, mg_group_size(group));
    if (!count)
        return 0;
    if (!group)
        return mg_data(out) == mg_data(in) ? 0 : mg_copy_into(out, mg_flat_view(in, 0, out->shape));
    return start_transfer(request, group, (mg_transfer){kind, either->dtype, count, .peer = peer}, out, in);
}

int mg_comm_wait(mg_request *request) {
    const mg_request pending = *request;
    *request = (mg_request){0};
    if (!pending.handle)
        return 0;
    mg_communicator *communicator = pending.group->communicator;
    if (WAITING(communicator->wait(communicator, pending.handle, pending.group->timeout)) < 0)
        return -1;
    const int status = pending.destination ? mg_copy_into(pending.destination, pending.out) : 0;
    mg_release(pending.in);
    mg_release(pending.out);
    mg_release(pending.destination);
    return status;
}

mg_tensor *mg_comm_run(const mg_group *group, mg_collective kind, mg_tensor *out, mg_tensor *in, int peer) {
    mg_request request = {0};
    return mg_comm_start(&request, group, kind, out, in, peer) < 0 || mg_comm_wait(&request) < 0 ? NULL : out;
}

mg_tensor *mg_start_all_to_all_rows(mg_request *request, const mg_group *group, mg_tensor *in, const int64_t *sent,
                                    const int64_t *received) {
    mg_tensor *out =
        mg_empty(mg_device_of(in), in->dtype, MG_SHAPE(mg_total_count(received, group->size), mg_cols(in)));
    const mg_transfer transfer = {MG_ALL_TO_ALL, in->dtype, mg_cols(in), .sent = sent, .received = received};
    return !out || start_transfer(request, group, transfer, out, in) < 0 ? NULL : out;
}

mg_tensor *mg_all_to_all_rows(const mg_group *group, mg_tensor *in, const int64_t *sent, const int64_t *received) {
    mg_request request = {0};
    mg_tensor *out = mg_start_all_to_all_rows(&request, group, in, sent, received);
    return mg_comm_wait(&request) < 0 ? NULL : out;
}
