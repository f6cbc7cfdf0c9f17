// The table of collectives, on NCCL. Each group has a stream of its own. A transfer waits, on the card, for the kernels
// launched before it, and later kernels wait for it only once its request is ended; so the two overlap in between.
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

static_assert(sizeof(ncclUniqueId) == MG_WORLD_ID_BYTES);
constexpr int OLDEST_NCCL = 21801; // 2.18.1 brought ncclCommSplit
constexpr size_t LEAST_STAGING_BYTES = 1 << 20;
constexpr double CLOSING_SECONDS = 10;
constexpr const char *NAMES[] = {"all-sum", "all-max", "all-gather", "reduce-scatter", "broadcast", "send", "receive"};

struct Group : mg_communicator {
    ncclComm_t comm;
    cudaStream_t stream;
    cudaEvent_t inputs_ready;
    const char *members;
    char *staging; // of a group for the host: where its buffers lie on the card
    size_t staging_bytes;
};

std::vector<Group *> &groups = *new std::vector<Group *>; // the world comes first
int32_t *roll;                                            // on the card: a slot for each rank of the world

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
    bool whole = true;
#define FIND(name) whole &= bool(nccl.name = reinterpret_cast<decltype(nccl.name)>(dlsym(library, "nccl" #name)));
    NCCL_FUNCTIONS(FIND)
    int version = 0;
    if (!whole || nccl.GetVersion(&version) != ncclSuccess || version < OLDEST_NCCL)
        return core->fail(MG_EDEVICE, "%s is older than NCCL 2.18, which megac needs", NCCL_LIBRARY);
    return 0;
}

ncclResult_t enqueue(const Group &g, const mg_transfer &t) {
    constexpr ncclDataType_t TYPES[] = {ncclFloat32, ncclBfloat16, ncclFloat16, ncclInt64, ncclInt32, ncclUint8};
    const ncclDataType_t type = TYPES[t.dtype];
    // clang-format off
    switch (t.kind) {
    case MG_ALL_REDUCE_SUM: return nccl.AllReduce(t.in, t.out, t.count, type, ncclSum, g.comm, g.stream);
    case MG_ALL_REDUCE_MAX: return nccl.AllReduce(t.in, t.out, t.count, type, ncclMax, g.comm, g.stream);
    case MG_ALL_GATHER: return nccl.AllGather(t.in, t.out, t.count, type, g.comm, g.stream);
    case MG_REDUCE_SCATTER: return nccl.ReduceScatter(t.in, t.out, t.count, type, ncclSum, g.comm, g.stream);
    case MG_BROADCAST: return nccl.Broadcast(t.in, t.out, t.count, type, t.peer, g.comm, g.stream);
    case MG_SEND: return nccl.Send(t.in, t.count, type, t.peer, g.comm, g.stream);
    default: return nccl.Recv(t.out, t.count, type, t.peer, g.comm, g.stream);
    }
    // clang-format on
}

// Several transfers go as one, so that a send and a receive can meet their peer's.
cudaEvent_t start_together(Group &g, std::initializer_list<mg_transfer> transfers, double timeout) {
    const char *what = NAMES[transfers.begin()->kind];
    const Watched watched = {what, g.members, timeout, g.comm};
    const Guard guard(watched); // the first use of a route blocks until it is connected
    if (check(cudaEventRecord(g.inputs_ready, stream), what) < 0 ||
        check(cudaStreamWaitEvent(g.stream, g.inputs_ready, 0), what) < 0 || check(nccl.GroupStart(), what) < 0)
        return nullptr;
    int status = 0;
    for (const mg_transfer &transfer : transfers)
        status = status < 0 ? status : check(enqueue(g, transfer), what);
    const ncclResult_t ended = nccl.GroupEnd();
    return status < 0 || check(ended, what) < 0 ? nullptr : watch(g.stream, watched);
}

// A request is the event that follows its transfer.
void *start(mg_communicator *self, const mg_transfer *transfer, double timeout) {
    return start_together(*static_cast<Group *>(self), {*transfer}, timeout);
}

int wait(mg_communicator *, void *request, double) {
    if (!request)
        return -1;
    const cudaEvent_t done = static_cast<cudaEvent_t>(request);
    const int status = check(cudaStreamWaitEvent(stream, done, 0), "waiting for a transfer");
    return release(done), status;
}

// Grows by doubling and frees nothing, since cudaFree would wait for every stream.
int make_room(Group &g, size_t bytes) {
    if (bytes <= g.staging_bytes)
        return 0;
    const size_t grown = mg_max(2 * bytes, LEAST_STAGING_BYTES);
    if (check(cudaMalloc(&g.staging, grown), "making room for a transfer") < 0)
        return g.staging_bytes = 0, -1;
    return g.staging_bytes = grown, 0;
}

void *start_for_host(mg_communicator *, const mg_transfer *transfer, double) { return new mg_transfer(*transfer); }

// Up, across and down again, all on the group's stream, which waits for no kernel.
int wait_for_host(mg_communicator *self, void *request, double timeout) {
    const std::unique_ptr<mg_transfer> t(static_cast<mg_transfer *>(request));
    Group &g = *static_cast<Group *>(self);
    const char *what = NAMES[t->kind];
    const size_t bytes = t->count * mg_dtype_size(t->dtype);
    const size_t in_bytes = !t->in ? 0 : t->kind == MG_REDUCE_SCATTER ? bytes * g.size : bytes;
    const size_t out_bytes = !t->out ? 0 : t->kind == MG_ALL_GATHER ? bytes * g.size : bytes;
    const size_t out_at = mg_round_up(in_bytes, MG_ALIGNMENT);
    const Guard guard({what, g.members, timeout, g.comm});
    if (make_room(g, out_at + out_bytes) < 0)
        return -1;
    const mg_transfer staged = {t->kind, t->dtype, t->count, g.staging, g.staging + out_at, t->peer};
    const bool failed =
        check(cudaMemcpyAsync(staged.in, t->in, in_bytes, cudaMemcpyHostToDevice, g.stream), what) < 0 ||
        check(enqueue(g, staged), what) < 0 ||
        check(cudaMemcpyAsync(t->out, staged.out, out_bytes, cudaMemcpyDeviceToHost, g.stream), what) < 0 ||
        check(cudaStreamSynchronize(g.stream), what) < 0;
    return failed ? -1 : 0;
}

// Learns the members' numbers in the world, for messages. A pair also connects its routes both ways: its first send
// would otherwise block the host until the peer receives, and a pipeline counts on sends that do not.
int introduce(Group &g, double timeout) {
    std::vector<int32_t> ranks(g.size);
    if (cuda_upload(roll + g.rank, &groups[0]->rank, sizeof *roll) < 0 ||
        wait(&g, start_together(g, {{MG_ALL_GATHER, MG_I32, 1, roll + g.rank, roll}}, timeout), timeout) < 0 ||
        cuda_download(ranks.data(), roll, g.size * sizeof *roll) < 0)
        return -1;
    std::string members;
    for (int i = 0; i < g.size; i++)
        if (i < 8 || i == g.size - 1)
            members += (!i ? "" : i > 8 ? ", ..., " : ", ") + std::to_string(ranks[i]);
    g.members = strdup(members.c_str());
    if (g.size != 2)
        return 0;
    const int peer = 1 - g.rank;
    const mg_transfer out = {MG_SEND, MG_I32, 1, roll, nullptr, peer},
                      in = {MG_RECV, MG_I32, 1, nullptr, roll + 1, peer};
    return wait(&g, start_together(g, {out, in}, timeout), timeout);
}

Group *adopt(ncclComm_t comm, mg_communicator table, const char *among, double timeout) {
    Group &g = *groups.emplace_back(new Group{table, comm, nullptr, nullptr, among});
    const char *what = "forming a group";
    // At a higher priority, so that a transfer's few blocks do not queue behind a large kernel's many.
    if (check(nccl.CommUserRank(comm, &g.rank), what) < 0 || check(nccl.CommCount(comm, &g.size), what) < 0 ||
        check(cudaStreamCreateWithPriority(&g.stream, cudaStreamNonBlocking, -1), what) < 0 ||
        check(cudaEventCreateWithFlags(&g.inputs_ready, cudaEventDisableTiming), what) < 0)
        return nullptr;
    return g.on_gpu && g.size > 1 && introduce(g, timeout) < 0 ? nullptr : &g;
}

ncclComm_t divide(const Group &g, int color, ncclConfig_t *config, double timeout) {
    const char *what = "forming a group";
    const Guard guard({what, g.members, timeout, g.comm});
    ncclComm_t part;
    // NCCL asks that the parent be idle.
    const bool failed = check(cudaStreamSynchronize(g.stream), what) < 0 ||
                        check(nccl.CommSplit(g.comm, color, g.rank, &part, config), what) < 0;
    return failed ? nullptr : part;
}

mg_communicator *split(mg_communicator *self, int color, double timeout) {
    const Group &g = *static_cast<Group *>(self);
    const ncclComm_t part = divide(g, color, nullptr, timeout);
    return part ? adopt(part, *self, g.members, timeout) : nullptr;
}

// NCCL runs a communicator's transfers in order, so those that must not wait for kernels need one of their own.
mg_communicator *split_for_host(mg_communicator *self, double timeout) {
    const Group &g = *static_cast<Group *>(self);
    nccl_abi::ncclConfig_t small;
    small.minCTAs = small.maxCTAs = 1; // one channel's buffers, and one block beside the running kernels
    const ncclComm_t twin = divide(g, 0, reinterpret_cast<ncclConfig_t *>(&small), timeout);
    return twin ? adopt(twin, {0, 0, false, true, start_for_host, wait_for_host, split}, g.members, timeout) : nullptr;
}

// A peer may still need what this rank has queued, or what NCCL's own threads have yet to put on the network.
void finish() {
    if (groups.empty())
        return;
    cudaStreamSynchronize(stream);
    const Guard guard({"closing", groups[0]->members, CLOSING_SECONDS}, true);
    stop_polling();
    for (auto g = groups.rbegin(); g != groups.rend(); ++g)
        nccl.CommDestroy((*g)->comm);
}

int new_world_id(char *id) {
    return load_nccl() < 0 ? -1 : check(nccl.GetUniqueId(reinterpret_cast<ncclUniqueId *>(id)), "making an id");
}

mg_communicator *join_world(const char *id, int rank, int size, double timeout) {
    if (roll) {
        core->fail(MG_ESTATE, "this process has already joined its GPU ranks");
        return nullptr;
    }
    if (load_nccl() < 0 || check(cudaMalloc(&roll, size * sizeof *roll), "joining the ranks") < 0)
        return nullptr;
    start_watchdog(rank, finish);
    const char *everyone = strdup(("0 to " + std::to_string(size - 1)).c_str());
    ncclComm_t comm;
    {
        const Guard guard({"start-up", everyone, timeout});
        if (check(nccl.CommInitRank(&comm, size, *reinterpret_cast<const ncclUniqueId *>(id), rank),
                  "joining the ranks") < 0)
            return nullptr;
    }
    return adopt(comm, {0, 0, true, true, start, wait, split, split_for_host}, everyone, timeout);
}

} // namespace

const mg_comm_backend nccl_backend = {new_world_id, join_world};
