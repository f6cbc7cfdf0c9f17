// Device memory: one arena that is inaccessible while the host runs, with poisoned red zones between allocations.
#include <sanitizer/asan_interface.h>
#include <signal.h>
#include <sys/mman.h>

#include <cstdlib>
#include <map>

#include "memory.h"
#include "streams.h"

namespace cudasim {
namespace {

constexpr size_t kAlignment = 256, kRedZoneBytes = 512, kHugePage = 2 << 20;
using Allocations = std::map<char *, size_t, std::less<>>;

std::mutex mutex;
char *arena;
size_t arena_used;
Allocations &device_allocations = *new Allocations, &pinned_allocations = *new Allocations; // outlive destructors
struct sigaction previous_action;

size_t round_up(size_t n, size_t multiple) { return (n + multiple - 1) / multiple * multiple; }
bool in_arena(const volatile void *pointer) { return arena && Span{arena, kDeviceBytes}.contains(pointer); }

bool covers(const Allocations &allocations, const volatile void *pointer, size_t bytes) {
    auto found = allocations.upper_bound(static_cast<char *>(const_cast<void *>(pointer)));
    if (found == allocations.begin())
        return false;
    const auto &[start, size] = *--found;
    return bytes <= size && uintptr_t(pointer) - uintptr_t(start) <= size - bytes;
}

void explain_fault(int, siginfo_t *info, void *) {
    if (in_arena(info->si_addr))
        fail("device address %p was dereferenced by the host, or is far out of bounds", info->si_addr);
    sigaction(SIGSEGV, &previous_action, nullptr); // not ours: the access faults again, into the previous handler
}

void map_arena() {
    void *memory =
        mmap(nullptr, kDeviceBytes + kHugePage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED)
        fail("cannot reserve address space for device memory");
    arena = reinterpret_cast<char *>(round_up(uintptr_t(memory), kHugePage));
    madvise(arena, kDeviceBytes, MADV_HUGEPAGE); // makes the two mprotect calls of each launch cheap
    struct sigaction action = {};
    action.sa_sigaction = explain_fault;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK;
    sigaction(SIGSEGV, &action, &previous_action);
}

void set_access(int protection) {
    if (mprotect(arena, arena_used, protection))
        fail("cannot change the protection of device memory");
}

void fill(void *to, int value, size_t bytes) {
    if (bytes && !is_idle())
        memset(to, value, bytes);
}

void check_copy_side(const void *pointer, size_t bytes, bool on_device) {
    if (on_device)
        check_global("cudaMemcpy", pointer, bytes, 1);
    else if (in_arena(pointer))
        fail("cudaMemcpy: %p is device memory, but the copy's kind says host", pointer);
}

__attribute__((no_sanitize_address)) bool red_zone_intact(const char *zone) {
    char all = kPoison;
    for (size_t i = 0; i < kRedZoneBytes; ++i)
        all &= zone[i];
    return all == char(kPoison);
}

} // namespace

DeviceAccess::DeviceAccess() : lock_(mutex) {
    if (!arena)
        map_arena();
    set_access(PROT_READ | PROT_WRITE);
}
DeviceAccess::~DeviceAccess() { set_access(PROT_NONE); }

void check_global(const char *what, const void *pointer, size_t bytes, size_t alignment) {
    check_aligned(what, uintptr_t(pointer), alignment);
    if (bytes && !covers(device_allocations, pointer, bytes) && !covers(pinned_allocations, pointer, bytes))
        fail("%s: %zu bytes at %p are not inside one device allocation", what, bytes, pointer);
}

void check_kernel_argument(const char *kernel, const volatile void *pointer) {
    std::lock_guard lock(mutex);
    if (pointer && !in_arena(pointer) && !covers(pinned_allocations, pointer, 0))
        fail("%s: argument %p points to ordinary host memory", kernel, const_cast<void *>(pointer));
}

bool is_pageable(const void *pointer) {
    std::lock_guard lock(mutex);
    return !in_arena(pointer) && !covers(pinned_allocations, pointer, 0);
}

void check_red_zones() {
    for (const auto &[start, bytes] : device_allocations)
        if (!red_zone_intact(start - kRedZoneBytes) || !red_zone_intact(start + bytes))
            fail("write outside the %zu-byte allocation at %p", bytes, start);
}

} // namespace cudasim

using namespace cudasim;

cudaError_t cudaMalloc(void **pointer, size_t bytes) {
    if (const cudaError_t refused = refuse_unsafe_call())
        return refused;
    count(__func__);
    DeviceAccess access;
    *pointer = nullptr;
    if (!bytes)
        return cudaSuccess;
    if (bytes > kDeviceBytes)
        return set_error(cudaErrorMemoryAllocation);
    const size_t footprint = round_up(bytes, kAlignment) + 2 * kRedZoneBytes;
    char *gap = arena; // first fit
    for (const auto &[start, size] : device_allocations) {
        if (gap + footprint <= start - kRedZoneBytes)
            break;
        gap = start + round_up(size, kAlignment) + kRedZoneBytes;
    }
    if (gap - arena + footprint > kDeviceBytes)
        return set_error(cudaErrorMemoryAllocation);
    arena_used = std::max(arena_used, round_up(gap - arena + footprint, kHugePage));
    set_access(PROT_READ | PROT_WRITE);
    ASAN_UNPOISON_MEMORY_REGION(gap, footprint);
    fill(gap, kPoison, footprint);
    ASAN_POISON_MEMORY_REGION(gap, footprint);
    ASAN_UNPOISON_MEMORY_REGION(gap + kRedZoneBytes, bytes);
    device_allocations[gap + kRedZoneBytes] = bytes;
    *pointer = gap + kRedZoneBytes;
    return cudaSuccess;
}

cudaError_t cudaFree(void *pointer) {
    if (const cudaError_t refused = refuse_unsafe_call())
        return refused;
    count(__func__);
    wait_for_transfers();
    DeviceAccess access;
    const auto allocation = device_allocations.extract(static_cast<char *>(pointer));
    if (!allocation)
        return pointer ? set_error(cudaErrorInvalidValue) : cudaSuccess;
    fill(pointer, kPoison, allocation.mapped());
    ASAN_POISON_MEMORY_REGION(pointer, allocation.mapped());
    return cudaSuccess;
}

cudaError_t cudaMallocHost(void **pointer, size_t bytes) {
    if (const cudaError_t refused = refuse_unsafe_call())
        return refused;
    std::lock_guard lock(mutex);
    if (posix_memalign(pointer, kAlignment, bytes))
        return set_error(cudaErrorMemoryAllocation);
    pinned_allocations[static_cast<char *>(memset(*pointer, kPoison, bytes))] = bytes;
    return cudaSuccess;
}

cudaError_t cudaFreeHost(void *pointer) {
    if (const cudaError_t refused = refuse_unsafe_call())
        return refused;
    std::lock_guard lock(mutex);
    if (pointer && !pinned_allocations.erase(static_cast<char *>(pointer)))
        return set_error(cudaErrorInvalidValue);
    free(pointer);
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    std::lock_guard lock(mutex);
    *free_bytes = *total_bytes = kDeviceBytes;
    for (const auto &allocation : device_allocations)
        *free_bytes -= allocation.second;
    return cudaSuccess;
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, cudaMemcpyKind kind) {
    DeviceAccess access;
    if (!bytes)
        return cudaSuccess;
    const bool infer = kind == cudaMemcpyDefault, both = kind == cudaMemcpyDeviceToDevice;
    check_copy_side(to, bytes, infer ? in_arena(to) : both || kind == cudaMemcpyHostToDevice);
    check_copy_side(from, bytes, infer ? in_arena(from) : both || kind == cudaMemcpyDeviceToHost);
    if (!is_idle())
        memmove(to, from, bytes);
    else if (!in_arena(to))
        memset(to, kIdleByte, bytes);
    return cudaSuccess;
}

cudaError_t cudaMemset(void *to, int value, size_t bytes) {
    DeviceAccess access;
    check_global("cudaMemset", to, bytes, 1);
    fill(to, value, bytes);
    return cudaSuccess;
}
