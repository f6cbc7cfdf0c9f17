// A stand-in for NCCL, over MPI, that is as awkward as NCCL may be. A transfer poisons its output at once and fills it
// only when something waits for it; its input must not change until then; the members' arguments must agree; sums
// round to their type at every step; and the first message between two ranks blocks the host until both have called.
// With CUDASIM_NCCL_FAULT=RANK, that rank's communicators report a remote error.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define MPICH_SKIP_MPICXX
#include <mpi.h>
#include <unistd.h>

#include <memory>
#include <set>
#include <vector>

#include "kernels/cuda/nccl/api.cuh"
#include "tests/cudasim/memory.h"

struct nccl_abi::ncclComm {
    MPI_Comm mpi;
    int rank, size;
    std::set<std::pair<int, bool>> routes; // (peer, outgoing)
};

namespace {
using Bytes = std::vector<char>;
enum Kind { ALL_REDUCE, REDUCE_SCATTER, ALL_GATHER, BROADCAST, POINT_TO_POINT };
enum { DATA_TAG, ROUTE_TAG };

struct Call { // travels before the data
    int64_t kind, count, type, op_or_root;
};

int depth, communicators, world_rank;
bool started_mpi;
std::vector<MPI_Request> connecting;

void await(MPI_Request request) {
    for (int done = 0, polls = 0; MPI_Test(&request, &done, MPI_STATUS_IGNORE), !done; polls++)
        polls < 1000 ? sched_yield() : usleep(200);
}

size_t size_of(int64_t type) {
    return type == ncclUint8 ? 1 : type == ncclInt64 ? 8 : type == ncclInt32 || type == ncclFloat32 ? 4 : 2;
}

template <class T> void fold(char *total, const char *share, int64_t count, bool maximum) {
    using Wide = std::conditional_t<std::is_integral_v<T>, T, float>;
    for (int64_t i = 0; i < count; i++) {
        T &to = reinterpret_cast<T *>(total)[i];
        const Wide a = Wide(to), b = Wide(reinterpret_cast<const T *>(share)[i]);
        to = T(maximum ? std::max(a, b) : Wide(a + b));
    }
}

void fold(const Call &call, char *total, const char *share) {
    const auto typed = call.type == ncclFloat32    ? fold<float>
                       : call.type == ncclBfloat16 ? fold<__nv_bfloat16>
                       : call.type == ncclFloat16  ? fold<__half>
                       : call.type == ncclInt64    ? fold<int64_t>
                       : call.type == ncclInt32    ? fold<int32_t>
                                                   : fold<uint8_t>;
    typed(total, share, call.count, call.op_or_root == ncclMax);
}

struct Transfer {
    Call call;
    const char *in;
    char *out;
    size_t in_bytes, out_bytes;
    Bytes sent, received; // each message is a Call and then the data
    MPI_Request request;

    void begin(int messages, size_t bytes) {
        cudasim::DeviceAccess access;
        cudasim::check_global("NCCL's input", in, in_bytes, size_of(call.type));
        cudasim::check_global("NCCL's output", out, out_bytes, size_of(call.type));
        sent.assign(reinterpret_cast<const char *>(&call), reinterpret_cast<const char *>(&call + 1));
        sent.insert(sent.end(), in, in + in_bytes);
        received.resize(messages * (sizeof call + bytes));
        std::fill_n(out, out_bytes, char(cudasim::kPoison));
    }

    void check_untouched() const {
        for (size_t i = 0; i < in_bytes; i++)
            if (!cudasim::Span{out, out_bytes}.contains(in + i) && in[i] != sent[sizeof call + i])
                cudasim::fail("NCCL's input at %p changed before the transfer was waited for", in);
        if (out_bytes && !cudasim::is_poison(out, out_bytes))
            cudasim::fail("NCCL's output at %p was written before the transfer was waited for", out);
    }

    void end(int rank, int messages) {
        await(request);
        cudasim::DeviceAccess access;
        check_untouched();
        for (int from = 0; from < messages; from++) {
            const char *message = &received[from * (received.size() / messages)], *data = message + sizeof call;
            if (memcmp(message, &call, sizeof call))
                cudasim::fail("the ranks of an NCCL call disagree on its kind, count, type, operation or root");
            data += call.kind == REDUCE_SCATTER ? rank * out_bytes : 0;
            if (call.kind == ALL_GATHER)
                memcpy(out + from * in_bytes, data, in_bytes);
            else if (from == (call.kind == BROADCAST ? call.op_or_root : 0))
                memcpy(out, data, out_bytes);
            else if (call.kind != BROADCAST)
                fold(call, out, data);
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
    t->begin(comm->size, t->in_bytes);
    MPI_Iallgather(t->sent.data(), t->sent.size(), MPI_BYTE, t->received.data(), t->sent.size(), MPI_BYTE, comm->mpi,
                   &t->request);
    cudasim::defer(stream, in, [t, comm] { t->end(comm->rank, comm->size); });
    return ncclSuccess;
}

ncclResult_t message(Call call, const void *in, void *out, int peer, ncclComm_t comm, cudaStream_t stream) {
    if (peer < 0 || peer >= comm->size || peer == comm->rank)
        return ncclInvalidArgument;
    ncclGroupStart();
    if (comm->routes.insert({peer, bool(in)}).second) {
        MPI_Request *request = &connecting.emplace_back();
        in ? MPI_Issend(nullptr, 0, MPI_BYTE, peer, ROUTE_TAG, comm->mpi, request)
           : MPI_Irecv(nullptr, 0, MPI_BYTE, peer, ROUTE_TAG, comm->mpi, request);
    }
    const size_t bytes = call.count * size_of(call.type);
    const auto t = std::make_shared<Transfer>(
        Transfer{call, static_cast<const char *>(in), static_cast<char *>(out), in ? bytes : 0, in ? 0 : bytes});
    cudasim::count("nccl message");
    cudasim::count("bytes into NCCL", t->in_bytes);
    t->begin(!in, bytes);
    in ? MPI_Issend(t->sent.data(), t->sent.size(), MPI_BYTE, peer, DATA_TAG, comm->mpi, &t->request)
       : MPI_Irecv(t->received.data(), t->received.size(), MPI_BYTE, peer, DATA_TAG, comm->mpi, &t->request);
    cudasim::defer(stream, in ? in : out, [t] { t->end(0, !t->in); });
    return ncclGroupEnd();
}

ncclResult_t wrap(ncclComm_t *comm, MPI_Comm mpi) {
    *comm = new ncclComm{mpi};
    MPI_Comm_rank(mpi, &(*comm)->rank);
    MPI_Comm_size(mpi, &(*comm)->size);
    return communicators++, ncclSuccess;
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
    const char *address = getenv("NCCL_COMM_ID");
    *id = {};
    address ? snprintf(id->internal, sizeof *id, "%s", address) : snprintf(id->internal, sizeof *id, "%d", getpid());
    return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int ranks, ncclUniqueId id, int rank) {
    int running, size;
    MPI_Initialized(&running);
    if ((started_mpi = !running))
        MPI_Init(nullptr, nullptr);
    MPI_Comm_rank(MPI_COMM_WORLD, &world_rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Comm mpi;
    MPI_Comm_dup(MPI_COMM_WORLD, &mpi);
    std::vector<ncclUniqueId> ids(size);
    MPI_Allgather(&id, sizeof id, MPI_BYTE, ids.data(), sizeof id, MPI_BYTE, mpi);
    for (const ncclUniqueId &other : ids)
        if (memcmp(&other, &id, sizeof id) || rank != world_rank || ranks != size)
            return ncclInvalidUsage;
    return wrap(comm, mpi);
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *part, ncclConfig_t *config) {
    if (color < 0 || depth || (config && (config->magic != 0xcafebeef || config->minCTAs > config->maxCTAs)))
        return ncclInvalidArgument;
    MPI_Request arrived;
    MPI_Ibarrier(comm->mpi, &arrived); // MPI_Comm_split would spin while it waits
    await(arrived);
    MPI_Comm mpi;
    MPI_Comm_split(comm->mpi, color, key, &mpi);
    return wrap(part, mpi);
}

ncclResult_t ncclCommCount(ncclComm_t comm, int *ranks) { return *ranks = comm->size, ncclSuccess; }
ncclResult_t ncclCommUserRank(ncclComm_t comm, int *rank) { return *rank = comm->rank, ncclSuccess; }

ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t *error) {
    const char *faulty = getenv("CUDASIM_NCCL_FAULT");
    return *error = faulty && atoi(faulty) == world_rank ? ncclRemoteError : ncclSuccess, ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    delete comm;
    if (!--communicators && started_mpi)
        MPI_Finalize();
    return ncclSuccess;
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

ncclResult_t ncclGroupStart() { return depth++, ncclSuccess; }
ncclResult_t ncclGroupEnd() {
    if (!depth)
        return ncclInvalidUsage;
    for (depth--; !depth && !connecting.empty(); connecting.pop_back())
        await(connecting.back());
    return ncclSuccess;
}

} // namespace nccl_abi
