// A stand-in for NCCL, which enforces NCCL's rules and takes every liberty that they allow:
// - A transfer poisons its output at once, and fills it only when something waits for it. Its input must not change
//   until then.
// - A send of any size completes only once it is received.
// - The first message between two ranks blocks the host until both have called.
// - A rank may send to itself only if the same group has the matching receive.
// - Within a group, no receive buffer may overlap the buffer of another send or receive.
// - The members' arguments must agree, and sums round to their type at every step.
// With NCCL_LAUNCH_ORDER_IMPLICIT=1, transfers run one at a time. With CUDASIM_NCCL_FAULT=RANK, that rank's
// communicators report a remote error.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <array>
#include <memory>
#include <numeric>
#include <random>
#include <set>
#include <utility>

#include "kernels/cuda/nccl/api.cuh"
#include "sockets.h"
#include "tests/cudasim/memory.h"
#include "tests/cudasim/streams.h"

using sockets::Bytes;
using sockets::Ticket;
enum Channel { COLLECTIVE, DATA, RECEIVING, CONNECT_SEND, CONNECT_RECV, CHANNELS };

struct nccl_abi::ncclComm {
    uint64_t number;          // no two communicators with a member in common have the same
    std::vector<int> members; // by their ranks in the world
    int rank, size;
    std::set<std::pair<int, bool>> connections; // (peer, outgoing)

    void send(int peer, Channel channel, const Bytes &message = {}) const {
        sockets::send(members[peer], number * CHANNELS + channel, message);
    }
    Ticket expect(int peer, Channel channel) const {
        return sockets::expect(members[peer], number * CHANNELS + channel);
    }
    std::vector<Ticket> all_gather(const Bytes &message) const {
        std::vector<Ticket> tickets;
        for (int peer = 0; peer < size; peer++) {
            send(peer, COLLECTIVE, message);
            tickets.push_back(expect(peer, COLLECTIVE));
        }
        return tickets;
    }
};

namespace {
enum Kind { ALL_REDUCE, REDUCE_SCATTER, ALL_GATHER, BROADCAST, POINT_TO_POINT };

struct Call { // the header of each message
    int64_t kind, count, type, op_or_root;
};

int group_depth, world_rank;
int64_t last_number;

// The state of the open group.
std::vector<Ticket> connecting;
struct Buffer {
    const char *start, *end;
    bool is_written;
};
std::vector<Buffer> buffers; // of its sends and receives
int unmatched_self_sends;

bool is_set(const char *name, const char *value) { return getenv(name) && !strcmp(getenv(name), value); }

template <class T> Bytes bytes_of(const T &value) {
    return {reinterpret_cast<const char *>(&value), reinterpret_cast<const char *>(&value + 1)};
}

size_t size_of(int64_t type) {
    return type == ncclUint8 ? 1 : type == ncclInt64 ? 8 : type == ncclInt32 || type == ncclFloat32 ? 4 : 2;
}

template <class T> void reduce(char *total, const char *addend, int64_t count, bool maximum) {
    using Wide = std::conditional_t<std::is_integral_v<T>, T, float>;
    for (int64_t i = 0; i < count; i++) {
        T &to = reinterpret_cast<T *>(total)[i];
        const Wide a = Wide(to), b = Wide(reinterpret_cast<const T *>(addend)[i]);
        to = T(maximum ? std::max(a, b) : Wide(a + b));
    }
}

void reduce(const Call &call, char *total, const char *addend) {
    const auto typed = call.type == ncclFloat32    ? reduce<float>
                       : call.type == ncclBfloat16 ? reduce<__nv_bfloat16>
                       : call.type == ncclFloat16  ? reduce<__half>
                       : call.type == ncclInt64    ? reduce<int64_t>
                       : call.type == ncclInt32    ? reduce<int32_t>
                                                   : reduce<uint8_t>;
    typed(total, addend, call.count, call.op_or_root == ncclMax);
}

struct Transfer {
    Call call;
    const char *in;
    char *out;
    size_t in_bytes, out_bytes;
    Bytes sent; // each message is a Call and then the data
    std::vector<Ticket> tickets;
    std::vector<Bytes> received;

    void begin() {
        cudasim::DeviceAccess access;
        cudasim::check_global("NCCL's input", in, in_bytes, size_of(call.type));
        cudasim::check_global("NCCL's output", out, out_bytes, size_of(call.type));
        sent = bytes_of(call);
        sent.insert(sent.end(), in, in + in_bytes);
        std::fill_n(out, out_bytes, char(cudasim::kPoison));
    }

    void check_untouched() const {
        for (size_t i = 0; i < in_bytes; i++)
            if (!cudasim::Span{out, out_bytes}.contains(in + i) && in[i] != sent[sizeof call + i])
                cudasim::fail("NCCL's input at %p changed before the transfer was waited for", in);
        if (out_bytes && !cudasim::is_poison(out, out_bytes))
            cudasim::fail("NCCL's output at %p was written before the transfer was waited for", out);
    }

    void await() {
        for (const Ticket &ticket : tickets)
            received.push_back(sockets::receive(ticket));
    }

    void end(int rank) {
        cudasim::DeviceAccess access;
        check_untouched();
        for (int from = 0; out && from < int(received.size()); from++) {
            const char *message = received[from].data(), *data = message + sizeof call;
            if (memcmp(message, &call, sizeof call))
                cudasim::fail("the ranks of an NCCL call disagree on its kind, count, type, operation or root");
            data += call.kind == REDUCE_SCATTER ? rank * out_bytes : 0;
            if (call.kind == ALL_GATHER)
                memcpy(out + from * in_bytes, data, in_bytes);
            else if (from == (call.kind == BROADCAST ? call.op_or_root : 0))
                memcpy(out, data, out_bytes);
            else if (call.kind != BROADCAST)
                reduce(call, out, data);
        }
    }
};

ncclResult_t collective(Call call, const void *in, void *out, ncclComm_t comm, cudaStream_t stream) {
    const size_t bytes = call.count * size_of(call.type), all = bytes * comm->size;
    const auto t = std::make_shared<Transfer>(Transfer{call, static_cast<const char *>(in), static_cast<char *>(out),
                                                       call.kind == REDUCE_SCATTER ? all : bytes,
                                                       call.kind == ALL_GATHER ? all : bytes});
    const ptrdiff_t in_place = call.kind == REDUCE_SCATTER ? comm->rank * bytes
                               : call.kind == ALL_GATHER   ? -comm->rank * bytes
                                                           : 0;
    if (t->in < t->out + t->out_bytes && t->out < t->in + t->in_bytes && t->out - t->in != in_place)
        return ncclInvalidArgument;
    cudasim::count("nccl collective");
    cudasim::count("bytes into NCCL", t->in_bytes);
    ncclGroupStart();
    t->begin();
    t->tickets = comm->all_gather(t->sent);
    cudasim::defer(
        stream, in, [t] { t->await(); }, [t, comm] { t->end(comm->rank); });
    return ncclGroupEnd();
}

ncclResult_t message(Call call, const void *in, void *out, int peer, ncclComm_t comm, cudaStream_t stream) {
    if (peer < 0 || peer >= comm->size)
        return ncclInvalidArgument;
    const size_t bytes = call.count * size_of(call.type);
    const char *start = static_cast<const char *>(in ? in : out);
    for (const Buffer &other : buffers)
        if ((out || other.is_written) && start < other.end && other.start < start + bytes)
            cudasim::fail("the NCCL buffers at %p and %p overlap within one group", start, other.start);
    ncclGroupStart();
    buffers.push_back({start, start + bytes, bool(out)});
    if (peer == comm->rank)
        unmatched_self_sends += in ? 1 : -1;
    if (comm->connections.insert({peer, bool(in)}).second) {
        comm->send(peer, in ? CONNECT_SEND : CONNECT_RECV);
        connecting.push_back(comm->expect(peer, in ? CONNECT_RECV : CONNECT_SEND));
    }
    const auto t = std::make_shared<Transfer>(
        Transfer{call, static_cast<const char *>(in), static_cast<char *>(out), in ? bytes : 0, in ? 0 : bytes});
    cudasim::count("nccl message");
    cudasim::count("bytes into NCCL", t->in_bytes);
    t->begin();
    in ? comm->send(peer, DATA, t->sent) : comm->send(peer, RECEIVING);
    t->tickets = {comm->expect(peer, in ? RECEIVING : DATA)};
    cudasim::defer(
        stream, buffers[0].start, [t] { t->await(); }, [t] { t->end(0); });
    return ncclGroupEnd();
}
} // namespace

namespace nccl_abi {

ncclResult_t ncclGetVersion(int *version) { return *version = 22809, ncclSuccess; }
const char *ncclGetLastError(ncclComm_t) { return ""; }
const char *ncclGetErrorString(ncclResult_t result) {
    return result == ncclRemoteError    ? "remote error"
           : result == ncclInvalidUsage ? "invalid usage"
                                        : "invalid argument";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    std::random_device random;
    *id = {};
    snprintf(id->internal, sizeof *id, "cudasim-nccl-%08x%08x", random(), random());
    return getenv("NCCL_COMM_ID") ? ncclInvalidUsage : ncclSuccess; // which works only within one subnet
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int ranks, ncclUniqueId id, int rank) {
    if (getenv("NCCL_COMM_ID"))
        return ncclInvalidUsage;
    sockets::join(id.internal, world_rank = rank, ranks);
    *comm = new ncclComm{0, std::vector<int>(ranks), rank, ranks};
    std::iota((*comm)->members.begin(), (*comm)->members.end(), 0);
    return is_set("NCCL_COMM_BLOCKING", "0") ? ncclInProgress : ncclSuccess;
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *child, ncclConfig_t *config) {
    if (color < 0 || group_depth || (config && (config->magic != 0xcafebeef || config->minCTAs > config->maxCTAs)))
        return ncclInvalidArgument;
    using Entry = std::array<int64_t, 4>;
    std::set<Entry> entries;
    for (const Ticket &ticket : comm->all_gather(bytes_of(Entry{key, world_rank, color, last_number + 1}))) {
        Entry entry;
        memcpy(&entry, sockets::receive(ticket).data(), sizeof entry);
        entries.insert(entry);
    }
    ncclComm &created = *(*child = new ncclComm{});
    for (const auto &[its_key, member, its_color, unused_number] : entries) {
        last_number = std::max(last_number, unused_number);
        if (member == world_rank)
            created.rank = created.members.size();
        if (its_color == color)
            created.members.push_back(member);
    }
    created.number = last_number;
    created.size = created.members.size();
    return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int *ranks) { return *ranks = comm->size, ncclSuccess; }
ncclResult_t ncclCommUserRank(ncclComm_t comm, int *rank) { return *rank = comm->rank, ncclSuccess; }

ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t *error) {
    const char *faulty = getenv("CUDASIM_NCCL_FAULT");
    return *error = faulty && atoi(faulty) == world_rank ? ncclRemoteError : ncclSuccess, ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    for (const Ticket &ticket : comm->all_gather(bytes_of(Call{-1})))
        sockets::receive(ticket);
    return delete comm, ncclSuccess;
}

ncclResult_t ncclAllReduce(const void *in, void *out, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
    return collective({ALL_REDUCE, int64_t(count), type, op}, in, out, comm, stream);
}
ncclResult_t ncclReduceScatter(const void *in, void *out, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
    return collective({REDUCE_SCATTER, int64_t(count), type, op}, in, out, comm, stream);
}
ncclResult_t ncclAllGather(const void *in, void *out, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
    return collective({ALL_GATHER, int64_t(count), type, 0}, in, out, comm, stream);
}
ncclResult_t ncclBroadcast(const void *in, void *out, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                           cudaStream_t stream) {
    return root < 0 || root >= comm->size ? ncclInvalidArgument
                                          : collective({BROADCAST, int64_t(count), type, root}, in, out, comm, stream);
}
ncclResult_t ncclSend(const void *in, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
    return message({POINT_TO_POINT, int64_t(count), type, 0}, in, nullptr, peer, comm, stream);
}
ncclResult_t ncclRecv(void *out, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
    return message({POINT_TO_POINT, int64_t(count), type, 0}, nullptr, out, peer, comm, stream);
}

ncclResult_t ncclGroupStart() {
    if (!group_depth++ && is_set("NCCL_LAUNCH_ORDER_IMPLICIT", "1"))
        cudasim::wait_for_transfers();
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
    if (!group_depth)
        return ncclInvalidUsage;
    if (--group_depth)
        return ncclSuccess;
    buffers.clear();
    if (std::exchange(unmatched_self_sends, 0))
        return connecting.clear(), ncclInvalidUsage;
    for (; !connecting.empty(); connecting.pop_back())
        sockets::receive(connecting.back());
    return ncclSuccess;
}

} // namespace nccl_abi
