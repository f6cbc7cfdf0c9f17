// The part of NCCL's interface that megac calls. CUDA toolkits come without nccl.h, so a build may lack it and use the
// declarations below. Where the header is found it is used, and the declarations are checked against it.
#pragma once
#include <cuda_runtime.h>
#include <limits.h>
#include <stddef.h>

namespace nccl_abi {
using ncclComm_t = struct ncclComm *;
struct ncclUniqueId {
    char internal[128];
};
enum ncclResult_t { ncclSuccess = 0, ncclInvalidArgument = 4, ncclInvalidUsage, ncclRemoteError, ncclInProgress };
enum ncclRedOp_t { ncclSum = 0, ncclMax = 2 };
enum ncclDataType_t { ncclUint8 = 1, ncclInt32, ncclInt64 = 4, ncclFloat16 = 6, ncclFloat32, ncclBfloat16 = 9 };
// The layout of NCCL 2.18. Later releases read only as many bytes as `size` says.
struct ncclConfig_t {
    size_t size = sizeof(ncclConfig_t);
    unsigned magic = 0xcafebeef, version = 21801;
    int blocking = INT_MIN, cgaClusterSize = INT_MIN, minCTAs = INT_MIN, maxCTAs = INT_MIN; // INT_MIN: the default
    const char *netName = nullptr;
    int splitShare = INT_MIN, trafficClass = INT_MIN; // 2.18 has padding in place of the last
};

#if !defined(__CUDACC__) || !__has_include(<nccl.h>)
extern "C" {
ncclResult_t ncclGetVersion(int *version);
ncclResult_t ncclGetUniqueId(ncclUniqueId *id);
ncclResult_t ncclCommInitRank(ncclComm_t *comm, int ranks, ncclUniqueId id, int rank);
ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *child, ncclConfig_t *config);
ncclResult_t ncclCommCount(ncclComm_t comm, int *ranks);
ncclResult_t ncclCommUserRank(ncclComm_t comm, int *rank);
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *error);
ncclResult_t ncclCommDestroy(ncclComm_t comm);
const char *ncclGetErrorString(ncclResult_t result);
const char *ncclGetLastError(ncclComm_t comm);
ncclResult_t ncclAllReduce(const void *in, void *out, size_t count, ncclDataType_t, ncclRedOp_t, ncclComm_t,
                           cudaStream_t);
ncclResult_t ncclReduceScatter(const void *in, void *out, size_t count, ncclDataType_t, ncclRedOp_t, ncclComm_t,
                               cudaStream_t);
ncclResult_t ncclAllGather(const void *in, void *out, size_t count, ncclDataType_t, ncclComm_t, cudaStream_t);
ncclResult_t ncclBroadcast(const void *in, void *out, size_t count, ncclDataType_t, int root, ncclComm_t, cudaStream_t);
ncclResult_t ncclSend(const void *in, size_t count, ncclDataType_t, int peer, ncclComm_t, cudaStream_t);
ncclResult_t ncclRecv(void *out, size_t count, ncclDataType_t, int peer, ncclComm_t, cudaStream_t);
ncclResult_t ncclGroupStart();
ncclResult_t ncclGroupEnd();
}
} // namespace nccl_abi
using namespace nccl_abi;
#else
} // namespace nccl_abi
#include <nccl.h>
#define AGREES(name) (int(name) == int(nccl_abi::name))
static_assert(sizeof(ncclUniqueId) == sizeof(nccl_abi::ncclUniqueId) && AGREES(ncclSum) && AGREES(ncclMax));
static_assert(AGREES(ncclSuccess) && AGREES(ncclInvalidArgument) && AGREES(ncclInvalidUsage));
static_assert(AGREES(ncclRemoteError) && AGREES(ncclInProgress) && AGREES(ncclUint8) && AGREES(ncclInt32));
static_assert(AGREES(ncclInt64) && AGREES(ncclFloat16) && AGREES(ncclFloat32) && AGREES(ncclBfloat16));
#define SAME_OFFSET(field) (offsetof(ncclConfig_t, field) == offsetof(nccl_abi::ncclConfig_t, field))
static_assert(SAME_OFFSET(magic) && SAME_OFFSET(minCTAs) && SAME_OFFSET(maxCTAs) && SAME_OFFSET(splitShare));
static_assert(NCCL_CONFIG_UNDEF_INT == INT_MIN);
#endif

// clang-format off
#define NCCL_FUNCTIONS(X) \
    X(GetVersion) X(GetUniqueId) X(CommInitRank) X(CommSplit) X(CommCount) X(CommUserRank) X(CommGetAsyncError) \
    X(CommDestroy) X(GetErrorString) X(GetLastError) X(AllReduce) X(ReduceScatter) X(AllGather) X(Broadcast) \
    X(Send) X(Recv) X(GroupStart) X(GroupEnd)
// clang-format on

// Filled by dlsym when NCCL is first needed, so that one GPU works without the library.
struct Nccl {
#define DECLARE(name) decltype(&nccl##name) name;
    NCCL_FUNCTIONS(DECLARE)
#undef DECLARE
};
extern Nccl nccl;
