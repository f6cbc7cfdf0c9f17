// The NCCL backend. Each communicator has a stream of its own. That stream waits for the kernels launched before a
// transfer, and the compute stream waits for the transfer only in `wait`, so kernels launched in between overlap it.
#include <dlfcn.h>

#include <memory>
#include <string>
#include <vector>

#include "kernels/cuda/backend.cuh"
#include "watchdog.cuh"

#ifndef NCCL_LIBRARY
#define NCCL_LIBRARY "libnccl.so.2"
#endif

Nccl nccl;

namespace {

static_assert(sizeof(ncclUniqueId) == MG_UNIQUE_ID_BYTES);
constexpr int OLDEST_NCCL = 21801; // 2.18.1 brought ncclCommSplit
constexpr size_t MIN_STAGING_BYTES = 1 << 20;
constexpr double SHUTDOWN_SECONDS = 10;
constexpr const char *NAMES[] = {"all-reduce", "all-reduce", "all-gather", "reduce-scatter",
                                 "all-to-all", "broadcast",  "send",       "receive"};
static_assert(sizeof NAMES / sizeof *NAMES == MG_RECV + 1);

struct Communicator : mg_communicator {
    ncclComm_t comm;
    cudaStream_t stream;
    cudaEvent_t inputs_ready;
    const char *members; // their world ranks, for error messages
    char *staging;       // device memory through which a host communicator's buffers pass
    size_t staging_bytes;
};

std::vector<Communicator *> &communicators = *new std::vector<Communicator *>; // the world comes first
int32_t *rank_buffer; // device memory, one entry for each rank of the world

int check(ncclResult_t result, const char *what) {
    if (result == ncclSuccess)
        return 0;
    const char *detail = nccl.GetLastError(nullptr);
    return core->fail(MG_EDEVICE, "NCCL failed in %s: %s%s%s", what, nccl.GetErrorString(result), *detail ? ": " : "",
                      detail);
}
using ::check;

int load_nccl() {
    void *library = dlopen(NCCL_LIBRARY, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return core->fail(MG_EDEVICE, "several GPU ranks need NCCL (%s): pip install 'megac[cuda]'", dlerror());
    bool has_all = true;
#define FIND(name) has_all &= bool(nccl.name = reinterpret_cast<decltype(nccl.name)>(dlsym(library, "nccl" #name)));
    NCCL_FUNCTIONS(FIND)
    int version = 0;
    if (!has_all || nccl.GetVersion(&version) != ncclSuccess || version < OLDEST_NCCL)
        return core->fail(MG_EDEVICE, "%s is older than NCCL 2.18, which megac needs", NCCL_LIBRARY);
    return 0;
}

// NCCL has had an all-to-all of its own only since 2.28. Sends and receives inside one group run concurrently, and
// only there may a rank send to itself. Both ends of an empty message know it, and leave it out.
ncclResult_t enqueue_all_to_all(const Communicator &c, const mg_transfer &t, ncclDataType_t type) {
    const size_t bytes = t.count * mg_dtype_size(t.dtype);
    ncclResult_t result = nccl.GroupStart();
    if (result != ncclSuccess)
        return result;
    char *in = static_cast<char *>(t.in), *out = static_cast<char *>(t.out);
    for (int peer = 0; peer < c.size && result == ncclSuccess; peer++) {
        const size_t sent = t.sent ? t.sent[peer] : 1, received = t.received ? t.received[peer] : 1;
        if (sent)
            result = nccl.Send(in, sent * t.count, type, peer, c.comm, c.stream);
        if (received && result == ncclSuccess)
            result = nccl.Recv(out, received * t.count, type, peer, c.comm, c.stream);
        in += sent * bytes, out += received * bytes;
    }
    const ncclResult_t ended = nccl.GroupEnd();
    return result == ncclSuccess ? ended : result;
}

ncclResult_t enqueue(const Communicator &c, const mg_transfer &t) {
    constexpr ncclDataType_t TYPES[] = {ncclFloat32, ncclBfloat16, ncclFloat16, ncclInt64, ncclInt32, ncclUint8};
    const ncclDataType_t type = TYPES[t.dtype];
    // clang-format off
    switch (t.kind) {
    case MG_ALL_REDUCE_SUM: return nccl.AllReduce(t.in, t.out, t.count, type, ncclSum, c.comm, c.stream);
    case MG_ALL_REDUCE_MAX: return nccl.AllReduce(t.in, t.out, t.count, type, ncclMax, c.comm, c.stream);
    case MG_ALL_GATHER: return nccl.AllGather(t.in, t.out, t.count, type, c.comm, c.stream);
    case MG_REDUCE_SCATTER: return nccl.ReduceScatter(t.in, t.out, t.count, type, ncclSum, c.comm, c.stream);
    case MG_ALL_TO_ALL: return enqueue_all_to_all(c, t, type);
    case MG_BROADCAST: return nccl.Broadcast(t.in, t.out, t.count, type, t.peer, c.comm, c.stream);
    case MG_SEND: return nccl.Send(t.in, t.count, type, t.peer, c.comm, c.stream);
    default: return nccl.Recv(t.out, t.count, type, t.peer, c.comm, c.stream);
    }
    // clang-format on
}

// The transfers form one NCCL group, so a send and a receive cannot deadlock against those of their peer.
cudaEvent_t start_grouped(Communicator &c, std::initializer_list<mg_transfer> transfers, double timeout) {
    const char *what = NAMES[transfers.begin()->kind];
    const Operation operation = {what, c.members, timeout, c.comm};
    const BlockingCall call(operation); // NCCL connects two ranks at their first transfer, and blocks meanwhile
    if (check(cudaEventRecord(c.inputs_ready, stream), what) < 0 ||
        check(cudaStreamWaitEvent(c.stream, c.inputs_ready, 0), what) < 0 || check(nccl.GroupStart(), what) < 0)
        return nullptr;
    int status = 0;
    for (const mg_transfer &transfer : transfers)
        status = status < 0 ? status : check(enqueue(c, transfer), what);
    const ncclResult_t ended = nccl.GroupEnd();
    return status < 0 || check(ended, what) < 0 ? nullptr : watch_stream(c.stream, operation);
}

// A request is the event that follows its transfer.
void *start(mg_communicator *self, const mg_transfer *transfer, double timeout) {
    return start_grouped(*static_cast<Communicator *>(self), {*transfer}, timeout);
}

int wait(mg_communicator *, void *request, double) {
    if (!request)
        return -1;
    const cudaEvent_t done = static_cast<cudaEvent_t>(request);
    const int status = check(cudaStreamWaitEvent(stream, done, 0), "waiting for a transfer");
    return release_event(done), status;
}

// The buffer doubles when it grows. The old one is not freed, because cudaFree would wait for every stream.
int reserve_staging(Communicator &c, size_t bytes) {
    if (bytes <= c.staging_bytes)
        return 0;
    const size_t grown = mg_max(2 * bytes, MIN_STAGING_BYTES);
    if (check(cudaMalloc(&c.staging, grown), "allocating a staging buffer") < 0)
        return c.staging_bytes = 0, -1;
    return c.staging_bytes = grown, 0;
}

void *start_for_host(mg_communicator *, const mg_transfer *transfer, double) { return new mg_transfer(*transfer); }

// Uploads, communicates and downloads, all on the communicator's stream, which waits for no kernel.
int wait_for_host(mg_communicator *self, void *request, double timeout) {
    const std::unique_ptr<mg_transfer> t(static_cast<mg_transfer *>(request));
    Communicator &c = *static_cast<Communicator *>(self);
    const char *what = NAMES[t->kind];
    const size_t in_bytes = t->in ? mg_input_bytes(t.get(), c.size) : 0;
    const size_t out_bytes = t->out ? mg_output_bytes(t.get(), c.size) : 0;
    const size_t out_at = mg_round_up(in_bytes, MG_ALIGNMENT);
    const BlockingCall call({what, c.members, timeout, c.comm});
    if (reserve_staging(c, out_at + out_bytes) < 0)
        return -1;
    mg_transfer staged = *t;
    staged.in = c.staging, staged.out = c.staging + out_at;
    const bool failed =
        check(cudaMemcpyAsync(staged.in, t->in, in_bytes, cudaMemcpyHostToDevice, c.stream), what) < 0 ||
        check(enqueue(c, staged), what) < 0 ||
        check(cudaMemcpyAsync(t->out, staged.out, out_bytes, cudaMemcpyDeviceToHost, c.stream), what) < 0 ||
        check(cudaStreamSynchronize(c.stream), what) < 0;
    return failed ? -1 : 0;
}

// Gathers the members' world ranks, for error messages. Two ranks also exchange a message, to connect both directions:
// the first send would otherwise block the host until the peer receives, and the pipeline needs sends that do not.
int connect_members(Communicator &c, double timeout) {
    std::vector<int32_t> ranks(c.size);
    const mg_transfer gather = {MG_ALL_GATHER, MG_I32, 1, rank_buffer + c.rank, rank_buffer};
    if (cuda_upload(gather.in, &communicators[0]->rank, sizeof *rank_buffer) < 0 ||
        wait(&c, start_grouped(c, {gather}, timeout), timeout) < 0 ||
        cuda_download(ranks.data(), rank_buffer, c.size * sizeof *rank_buffer) < 0)
        return -1;
    std::string members;
    for (int i = 0; i < c.size; i++)
        if (i < 8 || i == c.size - 1)
            members += (!i ? "" : i > 8 ? ", ..., " : ", ") + std::to_string(ranks[i]);
    c.members = strdup(members.c_str());
    if (c.size != 2)
        return 0;
    const int peer = 1 - c.rank;
    const mg_transfer out = {MG_SEND, MG_I32, 1, rank_buffer, nullptr, peer},
                      in = {MG_RECV, MG_I32, 1, nullptr, rank_buffer + 1, peer};
    return wait(&c, start_grouped(c, {out, in}, timeout), timeout);
}

Communicator *new_communicator(ncclComm_t comm, mg_communicator base, const char *members, double timeout) {
    Communicator &c = *communicators.emplace_back(new Communicator{base, comm, nullptr, nullptr, members});
    const char *what = "creating a group";
    // The stream has a higher priority, so that a transfer's few blocks do not queue behind a large kernel's many.
    if (check(nccl.CommUserRank(comm, &c.rank), what) < 0 || check(nccl.CommCount(comm, &c.size), what) < 0 ||
        check(cudaStreamCreateWithPriority(&c.stream, cudaStreamNonBlocking, -1), what) < 0 ||
        check(cudaEventCreateWithFlags(&c.inputs_ready, cudaEventDisableTiming), what) < 0)
        return nullptr;
    return c.on_gpu && c.size > 1 && connect_members(c, timeout) < 0 ? nullptr : &c;
}

ncclComm_t split_comm(const Communicator &c, int color, ncclConfig_t *config, double timeout) {
    const char *what = "creating a group";
    const BlockingCall call({what, c.members, timeout, c.comm});
    ncclComm_t child;
    // ncclCommSplit requires that the parent has no transfer in flight.
    const bool failed = check(cudaStreamSynchronize(c.stream), what) < 0 ||
                        check(nccl.CommSplit(c.comm, color, c.rank, &child, config), what) < 0;
    return failed ? nullptr : child;
}

mg_communicator *split(mg_communicator *self, const int *colors, const char *, double timeout) {
    const Communicator &c = *static_cast<Communicator *>(self);
    const ncclComm_t child = split_comm(c, colors[c.rank], nullptr, timeout);
    return child ? new_communicator(child, *self, c.members, timeout) : nullptr;
}

// NCCL runs a communicator's transfers in order, so those that must not wait for kernels need one of their own.
mg_communicator *split_for_host(mg_communicator *self, double timeout) {
    const Communicator &c = *static_cast<Communicator *>(self);
    nccl_abi::ncclConfig_t small;
    small.minCTAs = small.maxCTAs = 1; // so it has the buffers of one channel, and takes one block from the kernels
    const ncclComm_t comm = split_comm(c, 0, reinterpret_cast<ncclConfig_t *>(&small), timeout);
    return comm ? new_communicator(comm, {0, 0, false, true, start_for_host, wait_for_host, split}, c.members, timeout)
                : nullptr;
}

// A peer may still need what this rank has queued, or what NCCL's own threads have yet to put on the network.
void shut_down() {
    if (communicators.empty())
        return;
    cudaStreamSynchronize(stream);
    const BlockingCall call({"shutdown", communicators[0]->members, SHUTDOWN_SECONDS}, true);
    stop_polling();
    for (auto c = communicators.rbegin(); c != communicators.rend(); ++c)
        nccl.CommDestroy((*c)->comm);
}

int get_unique_id(char *id) {
    return load_nccl() < 0 ? -1 : check(nccl.GetUniqueId(reinterpret_cast<ncclUniqueId *>(id)), "creating a unique id");
}

mg_communicator *init_world(const char *id, int rank, int size, double timeout, volatile bool *comm_flags) {
    if (rank_buffer) {
        core->fail(MG_ESTATE, "this process has already initialized NCCL");
        return nullptr;
    }
    if (load_nccl() < 0 || check(cudaMalloc(&rank_buffer, size * sizeof *rank_buffer), "startup") < 0)
        return nullptr;
    start_watchdog(rank, comm_flags, shut_down);
    const char *members = strdup(("0 to " + std::to_string(size - 1)).c_str());
    ncclComm_t comm;
    {
        const BlockingCall call({"startup", members, timeout});
        if (check(nccl.CommInitRank(&comm, size, *reinterpret_cast<const ncclUniqueId *>(id), rank), "startup") < 0)
            return nullptr;
    }
    return new_communicator(comm, {0, 0, true, true, start, wait, split, split_for_host}, members, timeout);
}

} // namespace

const mg_comm_backend nccl_backend = {get_unique_id, init_world};
