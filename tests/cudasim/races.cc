// Finds races between blocks in global memory, whichever way the blocks happened to interleave. Each word remembers the
// block and epoch of its last write. Another block may touch it only after acquiring a release that followed the write.
// Float atomics count as writes, since their order changes the bits.
//
// It sees bulk copies, TMA, cp.async, float atomics, __ldcg and __stcg, from a launch's first atomic, acquire or
// release on. A block has one clock, so barriers inside a block are left to the order of warps to test.
#include "races.h"

#include <array>
#include <climits>
#include <unordered_map>

#include "block.h"
#include "memory.h"

namespace cudasim {

Communication communication;

namespace {

constexpr int kUnwritten = 0, kInFlight = INT_MAX, kUnfenced = INT_MAX - 1; // in place of an epoch
struct Write {
    int block, epoch;
};

constexpr size_t kWordBytes = 4, kPageWords = 1024;
std::unordered_map<uintptr_t, std::array<Write, kPageWords>> last_writes;
std::unordered_map<const void *, Clock> released; // by the counter's address
bool allows_unordered_sums;

// Calls body(last write) for each whole word. Without `create`, it skips pages that nothing has written.
template <class Body> void for_each_word(const void *global, size_t bytes, bool create, Body body) {
    if (!communication.operations)
        return;
    const uintptr_t end = (uintptr_t(global) + bytes) / kWordBytes;
    for (uintptr_t word = (uintptr_t(global) + kWordBytes - 1) / kWordBytes; word < end;) {
        const uintptr_t page = word / kPageWords, stop = std::min(end, (page + 1) * kPageWords);
        const auto found = create ? last_writes.try_emplace(page).first : last_writes.find(page);
        for (; found != last_writes.end() && word < stop; ++word)
            body(found->second[word % kPageWords]);
        word = stop;
    }
}

void merge(Clock &into, const Clock &from) {
    for (const auto &[number, epoch] : from)
        into[number] = std::max(into[number], epoch);
}

bool covers(const Clock &clock, Write write) {
    const auto found = clock.find(write.block);
    return found != clock.end() && found->second >= write.epoch;
}

void check(const char *what, const void *global, Write last, bool bulk) {
    if (last.epoch == kUnwritten || (last.block == block->number && last.epoch != kInFlight))
        return;
    ++communication.handovers;
    const char *cause = last.epoch == kInFlight                 ? "its bulk store is in flight: no bulk_wait"
                        : last.epoch == kUnfenced               ? "no fence_proxy_async_global followed its bulk_wait"
                        : !covers(block->clocks.acquired, last) ? "this block acquired no release that followed it"
                        : bulk && !covers(self->async_clock, last) ? "no fence_proxy_async_global followed the acquire"
                                                                   : nullptr;
    if (cause)
        fail("%s at %p races with a write by block %d: %s", what, global, last.block, cause);
}

void stamp(const Pieces &pieces, int epoch) {
    for (const Piece &piece : pieces)
        for_each_word(piece.global, piece.valid_bytes, true, [&](Write &last) { last = {block->number, epoch}; });
}

void communicate() {
    ++communication.operations;
    block->has_communicated = true;
}

Clock end_epoch() {
    Clock clock = block->clocks.acquired;
    clock[block->number] = block->clocks.epoch++;
    return clock;
}

} // namespace

void begin_race_detection() {
    communication = {};
    last_writes.clear();
    released.clear();
    allows_unordered_sums = getenv("CUDASIM_UNORDERED_SUMS");
}

void note_read(const char *what, const void *global, size_t bytes) {
    for_each_word(global, bytes, false, [&](Write last) { check(what, global, last, false); });
}
void note_write(const char *what, const void *global, size_t bytes) {
    for_each_word(global, bytes, true, [&](Write &last) {
        check(what, global, last, false);
        last = {block->number, block->clocks.epoch};
    });
}

void note_bulk_read(const char *what, const void *global, size_t bytes) {
    for_each_word(global, bytes, false, [&](Write last) { check(what, global, last, true); });
}
void note_bulk_write(const char *what, const void *global, size_t bytes) {
    for_each_word(global, bytes, true, [&](Write &last) {
        check(what, global, last, true);
        last = {block->number, kInFlight};
    });
}
void note_bulk_write_finished(const Pieces &pieces) {
    stamp(pieces, kUnfenced);
    self->unfenced.insert(self->unfenced.end(), pieces.begin(), pieces.end());
}
void fence_proxy_async_global() {
    for (const Piece &piece : self->unfenced)
        for_each_word(piece.global, piece.valid_bytes, false, [](Write &last) {
            if (last.block == block->number && last.epoch == kUnfenced)
                last.epoch = block->clocks.epoch;
        });
    self->unfenced.clear();
    self->async_clock = block->clocks.acquired;
}

void note_atomic(const void *address, size_t bytes, bool is_float) {
    if (is_shared(address))
        return;
    communicate();
    if (!is_float) {
        merge(block->clocks.observed, released[address]);
        merge(released[address], block->clocks.fenced);
    } else if (!allows_unordered_sums) {
        note_write("a float atomic", address, bytes);
    }
}

void acquire(const void *counter) {
    communicate();
    merge(block->clocks.acquired, released[counter]);
}
void release(const void *counter) {
    communicate();
    released[counter] = end_epoch();
}
void threadfence() {
    merge(block->clocks.acquired, block->clocks.observed);
    block->clocks.fenced = end_epoch();
}

void wait_for_other_blocks() {
    ++communication.waits;
    yield();
}

} // namespace cudasim
