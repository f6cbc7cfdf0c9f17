#include "group.h"

static int check(const mg_group *group, mg_collective kind, const mg_tensor *out, const mg_tensor *in, int peer) {
    const int size = mg_group_size(group);
    if (peer < 0 || peer >= size || (kind >= MG_SEND && peer == mg_group_rank(group)))
        return mg_refuse(MG_EVALUE, "rank %d of a group of %d has no peer %d", mg_group_rank(group), size, peer);
    if (kind >= MG_SEND)
        return 0;
    if (mg_numel(in) * (kind == MG_ALL_GATHER ? size : 1) != mg_numel(out) * (kind == MG_REDUCE_SCATTER ? size : 1) ||
        in->dtype != out->dtype || (kind == MG_BROADCAST && in != out))
        return mg_refuse(MG_EVALUE, "a collective of %d ranks cannot turn %s %s into %s %s", size,
                         mg_dtype_name(in->dtype), mg_shape_str(in->shape).text, mg_dtype_name(out->dtype),
                         mg_shape_str(out->shape).text);
    return 0;
}

static mg_dtype travelling_dtype(const mg_communicator *engine, mg_collective kind, mg_dtype dtype) {
    if (kind != MG_ALL_REDUCE_SUM && kind != MG_ALL_REDUCE_MAX && kind != MG_REDUCE_SCATTER)
        return dtype;
    return dtype == MG_BOOL ? MG_I32 : mg_is_float(dtype) && !engine->sums_16_bits ? MG_F32 : dtype;
}

int mg_comm_start(mg_request *request, const mg_group *group, mg_collective kind, mg_tensor *out, mg_tensor *in,
                  int peer) {
    if ((!out && kind != MG_SEND) || (!in && kind != MG_RECV) || check(group, kind, out, in, peer) < 0)
        return -1;
    const mg_tensor *smaller = kind == MG_ALL_GATHER || kind == MG_SEND ? in : out;
    if (!mg_numel(smaller))
        return 0;
    if (!group)
        return mg_data(out) == mg_data(in) ? 0 : mg_copy_into(out, mg_flat_view(in, 0, out->shape));
    mg_communicator *engine = group->communicator;
    mg_device *device = engine->on_gpu ? &mg_cuda : &mg_cpu;
    const mg_dtype dtype = travelling_dtype(engine, kind, smaller->dtype);
    mg_tensor *from = in ? mg_to_device(mg_as_dtype(in, dtype), device) : NULL, *to = out == in ? from : out;
    if (to && (to->dtype != dtype || mg_device_of(to) != device))
        to = mg_empty(device, dtype, out->shape);
    if ((in && !from) || (out && !to))
        return -1;
    const mg_transfer transfer = {kind, dtype, mg_numel(smaller), mg_data(from), mg_data(to), peer};
    void *handle = engine->start(engine, &transfer, group->timeout);
    if (handle)
        *request = (mg_request){group, handle, mg_retain(from), mg_retain(to), to == out ? NULL : mg_retain(out)};
    return handle ? 0 : -1;
}

int mg_comm_wait(mg_request *request) {
    const mg_request ended = *request;
    *request = (mg_request){0};
    if (!ended.handle)
        return 0;
    if (ended.group->communicator->wait(ended.group->communicator, ended.handle, ended.group->timeout) < 0)
        return -1;
    const int status = ended.destination ? mg_copy_into(ended.destination, ended.out) : 0;
    mg_release(ended.in);
    mg_release(ended.out);
    mg_release(ended.destination);
    return status;
}

mg_tensor *mg_comm_run(const mg_group *group, mg_collective kind, mg_tensor *out, mg_tensor *in, int peer) {
    mg_request request = {0};
    return mg_comm_start(&request, group, kind, out, in, peer) < 0 || mg_comm_wait(&request) < 0 ? NULL : out;
}
