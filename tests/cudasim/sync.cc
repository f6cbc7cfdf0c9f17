// Shuffles, votes, barriers, mbarriers and the register pool.
#include "block.h"
#include "memory.h"

namespace cudasim {
namespace {

struct Exchange {
    uint64_t value;
    int source_lane;
    uint64_t result;
};
Exchange *exchange(void *operand) { return static_cast<Exchange *>(operand); }

// An mbarrier's 8 bytes of shared memory hold this tag plus an index into block->barriers.mbarriers.
constexpr uint64_t kMBarrierTag = 0x6d62617200000000;

MBarrier &find_mbarrier(uint64_t *bar) {
    const uint32_t address = shared_address(bar);
    const uint64_t index = *bar - kMBarrierTag;
    if (index >= block->barriers.mbarriers.size() || block->barriers.mbarriers[index].address != address)
        fail("mbarrier 0x%x is not initialised, or has been overwritten", address);
    return block->barriers.mbarriers[index];
}

void end_phase_if_complete(MBarrier &bar) {
    if (bar.arrivals_missing || bar.bytes_missing)
        return;
    bar.arrivals_missing = bar.arrivals_per_phase;
    bar.parity ^= 1;
}

// Loads complete only here: when a thread waits for their phase and nothing else holds that phase up.
bool phase_has_ended(MBarrier &bar, int parity) {
    if (bar.parity == parity && !bar.arrivals_missing) {
        for (auto &land : bar.loads)
            bar.bytes_missing -= land();
        bar.loads.clear();
        end_phase_if_complete(bar);
    }
    return bar.parity != parity;
}

void check_parity(int parity) {
    if (parity != 0 && parity != 1)
        fail("mbarrier parity must be 0 or 1, not %d", parity);
}

} // namespace

uint64_t shuffle(uint32_t mask, uint64_t value, int source_lane) {
    Exchange mine{value, source_lane, 0};
    auto apply = [](void *const *lanes) {
        for (int i = 0; i < 32; ++i) {
            if (!lanes[i])
                continue;
            const Exchange *source = exchange(lanes[exchange(lanes[i])->source_lane]);
            exchange(lanes[i])->result = source ? source->value : ~uint64_t{0}; // undefined on the GPU, so poison
        }
    };
    join({"a shuffle", mask, apply, &mine});
    return mine.result;
}

uint32_t ballot(uint32_t mask, bool predicate) {
    Exchange mine{predicate, 0, 0};
    auto apply = [](void *const *lanes) {
        uint32_t votes = 0;
        for (int i = 0; i < 32; ++i)
            if (lanes[i])
                votes |= exchange(lanes[i])->value << i;
        for (int i = 0; i < 32; ++i)
            if (lanes[i])
                exchange(lanes[i])->result = votes;
    };
    join({"a vote, elect or __syncwarp", mask, apply, &mine});
    return mine.result;
}

int sync_block(bool predicate) {
    ++block->barriers.synced;
    block->barriers.sync_votes += predicate;
    sleep({[seen = block->barriers.sync_generation] { return block->barriers.sync_generation != seen; },
           [] { return "wait in __syncthreads"; }});
    return block->barriers.sync_result;
}

void named_barrier(int id, int thread_count, bool wait) {
    if (id < 1 || id > 15 || thread_count <= 0 || thread_count % 32)
        fail("invalid named barrier %d of %d threads", id, thread_count);
    struct Arrival {
        NamedBarrier &barrier;
        int thread_count, generation;
    } mine{block->barriers.named[id], thread_count, 0};
    auto arrive_as_warp = [](void *const *lanes) {
        const Arrival &first = *static_cast<Arrival *>(lanes[lane()]);
        NamedBarrier &barrier = first.barrier;
        if (!barrier.arrived)
            barrier.expected = first.thread_count;
        for (int i = 0; i < 32; ++i) {
            Arrival *arrival = static_cast<Arrival *>(lanes[i]);
            if (!arrival)
                continue;
            if (&arrival->barrier != &barrier || arrival->thread_count != barrier.expected)
                fail("threads disagree on a named barrier's id or thread count");
            arrival->generation = barrier.generation;
        }
        barrier.arrived += 32;
        if (barrier.arrived == barrier.expected)
            barrier.arrived = 0, ++barrier.generation;
    };
    join({"a named barrier", ~0u, arrive_as_warp, &mine});
    if (!wait)
        return;
    sleep({[&] { return mine.barrier.generation != mine.generation; },
           [&] {
               return text("wait on named barrier %d (%d of %d arrived)", id, mine.barrier.arrived, mine.thread_count);
           }});
}

void setmaxnreg(int registers, bool increase) {
    const int extra = registers - self->registers;
    if (increase ? extra < 0 : extra > 0)
        fail("setmaxnreg from %d to %d goes the wrong way", self->registers, registers);
    ballot(~0u, false);
    while (block->free_registers < extra)
        sleep({[extra] { return block->free_registers >= extra; },
               [] { return "wait in setmaxnreg_inc for free registers"; }});
    block->free_registers -= extra;
    self->registers = registers;
}

void mbarrier_init(uint64_t *bar, int arrivals) {
    if (arrivals < 1 || arrivals >= 1 << 20)
        fail("mbarrier_init: invalid arrival count %d", arrivals);
    shared_pointer("mbarrier_init", shared_address(bar), 8, 8);
    *bar = kMBarrierTag + block->barriers.mbarriers.size();
    block->barriers.mbarriers.push_back({shared_address(bar), arrivals, arrivals, 0, 0, {}});
}

void mbarrier_update(uint64_t *pointer, int arrivals, int expected_bytes) {
    MBarrier &bar = find_mbarrier(pointer);
    if (arrivals > bar.arrivals_missing)
        fail("mbarrier 0x%x: more arrivals than its phase expects", bar.address);
    bar.arrivals_missing -= arrivals;
    bar.bytes_missing += expected_bytes;
    end_phase_if_complete(bar);
}

void attach_load(uint64_t *bar, std::function<int()> land) { find_mbarrier(bar).loads.push_back(std::move(land)); }

bool mbarrier_try_wait(uint64_t *bar, int parity) {
    check_parity(parity);
    if (phase_has_ended(find_mbarrier(bar), parity))
        return true;
    yield();
    return false;
}

void mbarrier_wait(uint64_t *pointer, int parity) {
    check_parity(parity);
    MBarrier &bar = find_mbarrier(pointer);
    if (phase_has_ended(bar, parity))
        return;
    sleep({[&] { return phase_has_ended(bar, parity); },
           [&] {
               return text("wait on mbarrier 0x%x, parity %d (missing %d arrivals and %d bytes)", bar.address, parity,
                           bar.arrivals_missing, bar.bytes_missing);
           }});
}

} // namespace cudasim
