// Simulated device and shared memory, as the rest of the simulator sees them.
#pragma once
#include <cstdlib>
#include <mutex>
#include <vector>

#include "cudasim.h"

namespace cudasim {

constexpr int kPoison = 0xff; // NaN in every float format, -1 in every integer
constexpr size_t kDeviceBytes = size_t{80} << 30, kDefaultSharedBytes = 48 << 10, kMaxSharedBytes = 227 << 10;

inline bool is_poison(const char *p, size_t bytes) { return *p == char(kPoison) && !memcmp(p, p + 1, bytes - 1); }
inline void check_aligned(const char *what, uintptr_t address, size_t alignment) {
    if (address % alignment)
        fail("%s: 0x%zx is misaligned: needs a multiple of %zu", what, address, alignment);
}
// TMA and wgmma XOR address bits 7-9 into bits 4-6, as far as the swizzle is wide (16 bytes: not at all).
inline uint32_t swizzle_address(uint32_t address, int width) { return address ^ (address >> 3 & (width - 16)); }
// With CUDASIM_IDLE set, calls are checked and counted, but nothing runs and device memory is never touched: so models
// of any size can be dry-run. Every byte that is downloaded is kIdleByte, which makes small floats of every type.
inline bool is_idle() {
    static const bool idle = getenv("CUDASIM_IDLE");
    return idle;
}
constexpr int kIdleByte = 0x3c;
cudaError_t set_error(cudaError_t error);

// Device memory can be touched only while one of these exists. It also serialises host threads.
class CUDASIM_EXPORT DeviceAccess {
  public:
    DeviceAccess();
    ~DeviceAccess();

  private:
    std::lock_guard<std::mutex> lock_;
};
CUDASIM_EXPORT void check_global(const char *what, const void *pointer, size_t bytes, size_t alignment);
void check_red_zones();
bool is_pageable(const void *pointer); // neither device memory nor pinned

extern uint64_t launches;
void note_launch(const Launch &launch);

// Sets up shared memory for one launch. Each resident block has a place, counted from 0.
constexpr int kMaxResidentBlocks = 16; // every thread's stack takes two of Linux's 65,530 memory mappings
class SharedMemory {
  public:
    explicit SharedMemory(const Launch &launch);
    ~SharedMemory();
    void begin_block(int place);
    void resume_block(int place);
    void end_block();
    size_t static_bytes_written() const;

  private:
    void switch_to(int place);
    std::vector<char> host_tls_;
};
bool is_shared(const volatile void *pointer);
char *shared_pointer(const char *what, uint32_t address, size_t bytes, size_t alignment);
// One 16-byte chunk of shared memory as TMA and wgmma (the async proxy) access it.
const char *async_read(const char *what, uint32_t address);
void async_write(const char *what, uint32_t address, const void *chunk);

} // namespace cudasim
