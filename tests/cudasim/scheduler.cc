// Runs a grid: blocks in turn, threads as fibers. A warp runs until none of its lanes can go on, which puts warps
// as far apart as their synchronisation allows and so turns most races into wrong results.
#include <algorithm>
#include <cstdarg>
#include <numeric>
#include <random>

#include "block.h"
#include "memory.h"

extern "C" __attribute__((weak)) void __sanitizer_print_stack_trace();

namespace cudasim {

Thread threads[kMaxThreads];
Thread *self;
Block block;

namespace {

constexpr int kMaxIdlePasses = 10000; // polling for this long while nothing else happens counts as deadlock
const Launch *launch;
long pass, last_busy_pass;

// The order of blocks, warps and lanes. CUDASIM_ORDER is forward (the default), reverse, random or random:SEED.
class Order {
  public:
    Order() {
        const char *setting = getenv("CUDASIM_ORDER");
        const std::string name = setting && *setting ? setting : "forward";
        unsigned seed = 1;
        reverse_ = name == "reverse";
        random_ = name == "random" || sscanf(name.c_str(), "random:%u", &seed) == 1;
        if (!reverse_ && !random_ && name != "forward")
            fail("CUDASIM_ORDER must be forward, reverse or random[:SEED]");
        generator_.seed(seed);
    }
    template <class T> void arrange(T *items, size_t count) {
        std::iota(items, items + count, 0);
        if (reverse_)
            std::reverse(items, items + count);
        if (random_)
            std::shuffle(items, items + count, generator_);
    }
    bool preempt() { return random_ && generator_() % 4 == 0; }

  private:
    bool reverse_, random_;
    std::mt19937 generator_;
};

void thread_main() {
    for (;;) { // fibers are reused by every block
        launch->run_thread();
        self->exited = true;
        --block.live;
        last_busy_pass = pass;
        self->fiber.suspend();
    }
}

// Applies each collective that all its live lanes have reached, and wakes them.
bool complete_collectives(Thread *warp, int lanes) {
    uint32_t live = 0, waiting = 0;
    for (int i = 0; i < lanes; ++i)
        live |= uint32_t{!warp[i].exited} << i, waiting |= uint32_t{!!warp[i].collective} << i;
    bool completed = false;
    while (waiting) {
        self = &warp[__builtin_ctz(waiting)];
        const Collective &first = *self->collective;
        void *operands[32] = {};
        uint32_t present = 0;
        for (int i = 0; i < lanes; ++i) {
            const Collective *c = warp[i].collective;
            if (c && c->mask == first.mask && c->apply == first.apply)
                present |= 1u << i, operands[i] = c->operand;
        }
        waiting &= ~present;
        if (present != (first.mask & live))
            continue;
        first.apply(operands);
        for (int i = 0; i < lanes; ++i)
            if (present >> i & 1)
                warp[i].collective = nullptr;
        completed = true;
    }
    return completed;
}

// Gives each lane that can run one turn. Returns whether anything happened.
bool step_warp(Thread *warp, int lanes, Order &order) {
    int turns[32];
    order.arrange(turns, lanes);
    bool ran = false;
    for (int i = 0; i < lanes; ++i) {
        self = &warp[turns[i]];
        if (self->exited || self->collective || (self->sleep && !self->sleep->over()))
            continue;
        self->sleep = nullptr;
        threadIdx = self->index;
        self->fiber.resume(thread_main);
        ran = true;
    }
    return complete_collectives(warp, lanes) || ran;
}

[[noreturn]] void report_deadlock() {
    auto state = [](const Thread &t) {
        if (t.collective)
            return text("wait in %s for the other lanes of mask 0x%08x", t.collective->name, t.collective->mask);
        return t.exited ? "have exited" : t.sleep ? t.sleep->describe() : "are running";
    };
    std::string report;
    for (int first = 0, end = 0; first < block.size; first = end) {
        while (end < block.size && state(threads[end]) == state(threads[first]))
            ++end;
        report += text("\n  threads %d-%d %s", first, end - 1, state(threads[first]).c_str());
    }
    fail("deadlock%s", report.c_str());
}

void begin_block() {
    block = {};
    block.size = block.live = blockDim.x * blockDim.y * blockDim.z;
    for (unsigned id = 0; id < unsigned(block.size); ++id) {
        Thread &t = threads[id];
        t.id = id;
        t.index = {id % blockDim.x, id / blockDim.x % blockDim.y, id / blockDim.x / blockDim.y};
        t.exited = t.wgmma_fenced = false;
        t.wgmmas_issued = 0;
        t.registers = std::min(65536 / block.size / 8 * 8, 256); // the most that __launch_bounds__(size, 1) allows
        t.cp_asyncs.in_flight.clear();
    }
}

void run_block(Order &order) {
    const int warps = (block.size + 31) / 32;
    for (last_busy_pass = pass; block.live; ++pass) {
        if (block.synced == block.live) { // released between passes, so that the chosen order holds after each barrier
            block.sync_result = block.sync_votes;
            block.synced = block.sync_votes = 0;
            ++block.sync_generation;
        }
        int turns[kMaxThreads / 32];
        order.arrange(turns, warps);
        for (int i = 0; i < warps; ++i)
            while (step_warp(threads + 32 * turns[i], std::min(32, block.size - 32 * turns[i]), order) &&
                   !order.preempt()) {
            }
        self = nullptr;
        if (pass - last_busy_pass > kMaxIdlePasses)
            report_deadlock();
    }
}

void check_nothing_in_flight() {
    for (const MBarrier &bar : block.mbarriers)
        if (!bar.loads.empty())
            fail("the block ended with a load in flight: no mbarrier_wait on 0x%x", bar.address);
    for (int id = 0; id < block.size; ++id) {
        const Thread &t = threads[id];
        if (!t.bulk_stores.in_flight.empty())
            fail("thread %d ended with a store in flight: no bulk_commit and bulk_wait_read", id);
        if (!t.wgmmas.in_flight.empty())
            fail("thread %d ended with a wgmma in flight: no wgmma_commit and wgmma_wait", id);
        if (t.wgmmas_issued != threads[id & ~127].wgmmas_issued)
            fail("only part of warpgroup %d issued a wgmma", id / 128);
    }
}

void check_launch_limits(size_t static_shared_bytes) {
    const dim3 g = launch->grid, b = launch->block;
    if (!g.x || !g.y || !g.z || g.x > INT32_MAX || g.y > 65535 || g.z > 65535)
        fail("invalid grid (%u, %u, %u)", g.x, g.y, g.z);
    if (!b.x || !b.y || !b.z || b.z > 64 || double(b.x) * b.y * b.z > kMaxThreads)
        fail("invalid block (%u, %u, %u)", b.x, b.y, b.z);
    const size_t dynamic = launch->dynamic_shared_bytes, opted_in = dynamic_shared_limit(launch->kernel);
    if (opted_in ? dynamic > opted_in : dynamic + static_shared_bytes > kDefaultSharedBytes)
        fail("%zu dynamic and %zu static bytes of shared memory need a larger "
             "cudaFuncAttributeMaxDynamicSharedMemorySize",
             dynamic, static_shared_bytes);
    if (opted_in + static_shared_bytes > kMaxSharedBytes)
        fail("static and dynamic shared memory exceed 227 KB");
}

} // namespace

void run_grid(const Launch &requested) {
    DeviceAccess access;
    static Order order;
    launch = &requested;
    note_launch(requested);
    check_launch_limits(0);
    if (is_idle()) {
        launch = nullptr;
        return;
    }
    gridDim = launch->grid, blockDim = launch->block;
    std::vector<size_t> blocks(size_t{gridDim.x} * gridDim.y * gridDim.z);
    order.arrange(blocks.data(), blocks.size());
    SharedMemory shared(*launch);
    for (size_t id : blocks) {
        blockIdx = make_uint3(id % gridDim.x, id / gridDim.x % gridDim.y, id / gridDim.x / gridDim.y);
        shared.begin_block();
        begin_block();
        run_block(order);
        check_nothing_in_flight();
        shared.end_block();
        // dynamic_smem's alignment makes ptxas pad the static part to 1024 bytes.
        if (id == 0)
            check_launch_limits((shared.static_bytes_written() + 1023) / 1024 * 1024);
    }
    block.size = 0;
    check_red_zones();
    launch = nullptr;
}

void sleep(const Sleep &sleep) {
    last_busy_pass = pass;
    self->sleep = &sleep;
    self->fiber.suspend();
}

void yield() {
    const Sleep until_next_pass{[now = pass] { return pass != now; }, [] { return "poll without end"; }};
    self->sleep = &until_next_pass;
    self->fiber.suspend();
}

void join(const Collective &collective) {
    if (!(collective.mask >> lane() & 1))
        fail("%s: lane %d is not in mask 0x%08x", collective.name, lane(), collective.mask);
    last_busy_pass = pass;
    self->collective = &collective;
    self->fiber.suspend();
}

int lane() { return self->id % 32; }

std::string text(const char *format, ...) {
    char buffer[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(buffer, sizeof buffer, format, arguments);
    va_end(arguments);
    return buffer;
}

void fail(const char *format, ...) {
    fflush(stdout);
    fputs("cudasim: ", stderr);
    if (launch)
        fprintf(stderr, "%s: ", launch->name);
    if (block.size)
        fprintf(stderr, "block (%u, %u, %u): ", blockIdx.x, blockIdx.y, blockIdx.z);
    if (self)
        fprintf(stderr, "thread %d: ", self->id);
    va_list arguments;
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fputc('\n', stderr);
    if (__sanitizer_print_stack_trace)
        __sanitizer_print_stack_trace();
    abort();
}

} // namespace cudasim
