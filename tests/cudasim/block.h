// The state of a resident thread block, and how its threads wait.
#pragma once
#include <deque>
#include <string>
#include <vector>

#include "cuda_runtime.h"
#include "fiber.h"
#include "order.h"
#include "races.h"

namespace cudasim {

// Asynchronous operations in commit groups. They take effect as late as they may: at the wait that covers them.
template <class Operation> struct CommitQueue {
    std::deque<std::pair<long, Operation>> in_flight;
    long open_group = 0;

    void issue(Operation operation) { in_flight.emplace_back(open_group, std::move(operation)); }
    void commit() { ++open_group; }
    bool due(int pending) const { return !in_flight.empty() && in_flight.front().first < open_group - pending; }
    Operation pop() {
        Operation oldest = std::move(in_flight.front().second);
        in_flight.pop_front();
        return oldest;
    }
};

struct CpAsync {
    void *shared;
    const void *global;
    int bytes, valid_bytes;
};
// A bulk copy as 16-byte pieces. Only the first `valid_bytes` of a piece exist in global memory.
struct Piece {
    uint32_t shared;
    int valid_bytes;
    char *global;
};
using Pieces = std::vector<Piece>;
struct BulkStore {
    const char *name;
    Pieces pieces;
    bool add;
    std::vector<char> data; // empty until it has read its source
};
struct LaneWgmma {
    Wgmma instruction;
    float *d;
    uint32_t a[4];
};

// An operation that the lanes in `mask` perform together. `apply` runs once, when all have arrived.
struct Collective {
    const char *name;
    uint32_t mask;
    void (*apply)(void *const *operands); // indexed by lane; null for a lane that takes no part
    void *operand;
};
// Why a thread sleeps. The scheduler calls `over` to poll, and `describe` to report a deadlock.
struct Sleep {
    std::function<bool()> over;
    std::function<std::string()> describe;
};

struct Thread {
    Fiber fiber;
    int id;
    uint3 index;
    bool exited;
    const Sleep *sleep;
    const Collective *collective;
    CommitQueue<CpAsync> cp_asyncs;
    CommitQueue<BulkStore> bulk_stores;
    Pieces unfenced;   // written by its finished bulk stores, since its last proxy fence on global memory
    Clock async_clock; // its block's clock at that fence
    CommitQueue<LaneWgmma> wgmmas;
    bool wgmma_fenced;
    int wgmmas_issued, registers;
};

struct NamedBarrier {
    int expected, arrived, generation;
};
struct MBarrier {
    uint32_t address;
    int arrivals_per_phase, arrivals_missing, bytes_missing, parity;
    std::vector<std::function<int()>> loads; // each delivers its data and returns the byte count
};

constexpr int kMaxThreads = 1024;

struct Barriers {
    int synced, sync_votes, sync_result, sync_generation; // __syncthreads
    NamedBarrier named[16];
    std::deque<MBarrier> mbarriers;
};

// One block after another takes this place, and reuses its fibers.
struct Block {
    int number; // in the grid
    uint3 index;
    int size, live, free_registers;
    Barriers barriers;
    BlockClocks clocks;
    bool has_communicated, was_busy; // the second, in its last pass
    Thread threads[kMaxThreads];
};

extern const Launch *launch; // each of these is the running one, or null
extern Block *block;
extern Thread *self;

// These four act on `block`.
void begin_threads();
bool run_pass(Order &order); // gives every warp a turn, and returns whether any did more than poll
std::string describe_threads();
void end_threads();

// Bulk stores that no thread waits for reach global memory when the kernel ends.
void abandon_bulk_stores(Thread &thread);
void finish_abandoned_stores();

void sleep(const Sleep &sleep);
void let_others_run_ahead(); // until they stall, so that an asynchronous operation takes as long as it may
void join(const Collective &collective);
// Makes an asynchronous load count towards the current phase of an mbarrier.
void attach_load(uint64_t *bar, std::function<int()> land);
size_t dynamic_shared_limit(const void *kernel);
size_t shared_bytes_per_block();
__attribute__((format(printf, 1, 2))) std::string text(const char *format, ...);

} // namespace cudasim
