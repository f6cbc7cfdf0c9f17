// Runs a block's threads, as fibers. A warp runs until none of its lanes can go on, which puts warps
// as far apart as their synchronisation allows and so turns most races into wrong results.
#include <algorithm>
#include <cstdarg>

#include "block.h"
#include "memory.h"

extern "C" __attribute__((weak)) void __sanitizer_print_stack_trace();

namespace cudasim {

const Launch *launch;
Block *block;
Thread *self;

namespace {

long pass, last_busy_pass;

void thread_main() {
    for (;;) { // fibers are reused by every block
        launch->run_thread();
        self->exited = true;
        --block->live;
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
    int schedule[32];
    order.arrange(schedule, lanes);
    bool ran = false;
    for (int i = 0; i < lanes; ++i) {
        self = &warp[schedule[i]];
        if (self->exited || self->collective || (self->sleep && !self->sleep->over()))
            continue;
        self->sleep = nullptr;
        threadIdx = self->index;
        self->fiber.resume(thread_main);
        ran = true;
    }
    return complete_collectives(warp, lanes) || ran;
}

} // namespace

void begin_threads() {
    block->barriers = {};
    block->free_registers = 0;
    block->size = block->live = blockDim.x * blockDim.y * blockDim.z;
    for (unsigned id = 0; id < unsigned(block->size); ++id) {
        Thread &t = block->threads[id];
        t.id = id;
        t.index = {id % blockDim.x, id / blockDim.x % blockDim.y, id / blockDim.x / blockDim.y};
        t.exited = t.wgmma_fenced = false;
        t.wgmmas_issued = 0;
        t.registers = std::min(65536 / block->size / 8 * 8, 256); // the most that __launch_bounds__(size, 1) allows
        t.cp_asyncs.in_flight.clear();
        t.unfenced.clear();
        t.async_clock.clear();
    }
}

bool run_pass(Order &order) {
    ++pass;
    // __syncthreads is released between passes, so that the chosen order holds after each barrier.
    if (Barriers &barriers = block->barriers; barriers.synced == block->live) {
        barriers.sync_result = barriers.sync_votes;
        barriers.synced = barriers.sync_votes = 0;
        ++barriers.sync_generation;
    }
    const int warps = (block->size + 31) / 32;
    int schedule[kMaxThreads / 32];
    order.arrange(schedule, warps);
    for (int i = 0; i < warps; ++i)
        while (step_warp(block->threads + 32 * schedule[i], std::min(32, block->size - 32 * schedule[i]), order) &&
               !order.preempt()) {
        }
    self = nullptr;
    return block->was_busy = last_busy_pass == pass;
}

std::string describe_threads() {
    auto state = [](int id) {
        const Thread &t = block->threads[id];
        if (t.collective)
            return text("wait in %s for the other lanes of mask 0x%08x", t.collective->name, t.collective->mask);
        return t.exited ? "have exited" : t.sleep ? t.sleep->describe() : "are running";
    };
    std::string report;
    for (int first = 0, end = 0; first < block->size; first = end) {
        while (end < block->size && state(end) == state(first))
            ++end;
        report += text("\n  threads %d-%d %s", first, end - 1, state(first).c_str());
    }
    return report;
}

void end_threads() {
    for (const MBarrier &bar : block->barriers.mbarriers)
        if (!bar.loads.empty())
            fail("the block ended with a load in flight: no mbarrier_wait on 0x%x", bar.address);
    for (int id = 0; id < block->size; ++id) {
        Thread &t = block->threads[id];
        abandon_bulk_stores(t);
        if (!t.wgmmas.in_flight.empty())
            fail("thread %d ended with a wgmma in flight: no wgmma_commit and wgmma_wait", id);
        if (t.wgmmas_issued != block->threads[id & ~127].wgmmas_issued)
            fail("only part of warpgroup %d issued a wgmma", id / 128);
    }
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

void let_others_run_ahead() {
    constexpr int kMaxPasses = 64; // a thread that polls for this one may look busy
    last_busy_pass = pass;
    int passes = 0;
    do
        yield();
    while (block->was_busy && ++passes < kMaxPasses);
    last_busy_pass = pass;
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
    if (block)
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
