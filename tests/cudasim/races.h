// What the race detector keeps for each block, and what the rest of the simulator tells it.
#pragma once
#include <cstddef>
#include <map>
#include <vector>

namespace cudasim {

// A vector clock: for each block, the last of its epochs whose writes are known to be visible.
using Clock = std::map<int, int>;

struct BlockClocks {
    int epoch = 1; // ends at each release or __threadfence
    Clock acquired;
    Clock observed; // through relaxed atomics: the next __threadfence acquires it
    Clock fenced;   // at the last __threadfence: a relaxed atomic releases it
};

// What the blocks of the running kernel have done with each other.
struct Communication {
    long operations; // atomics, acquires and releases
    long waits;      // polls of global memory that failed
    long handovers;  // accesses to a word that another block wrote
};
extern Communication communication;

void begin_race_detection(); // for each launch
struct Piece;
void note_bulk_read(const char *what, const void *global, size_t bytes);
void note_bulk_write(const char *what, const void *global, size_t bytes);
void note_bulk_write_finished(const std::vector<Piece> &pieces);

} // namespace cudasim
