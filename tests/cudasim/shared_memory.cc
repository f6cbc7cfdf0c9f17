// Shared memory. Each resident block has a buffer for the dynamic part. __shared__ variables are thread-locals, so the
// static part is the TLS segment of the kernel's module: it is saved before a launch, poisoned for each block, copied
// out and in when blocks switch, and restored afterwards.
#include <link.h>
#include <sanitizer/asan_interface.h>

#include <algorithm>

#include "block.h"
#include "memory.h"

namespace cudasim {
namespace {

constexpr uint32_t kDynamicBase = 1024, kStaticBase = 256 << 10; // addresses in the shared window
constexpr size_t kRedZoneBytes = 4096;

struct Region {
    char *start;
    size_t bytes;
    uint32_t address;
};
Region dynamic_part{nullptr, 0, kDynamicBase}, static_part;

struct Place {
    alignas(1024) char dynamic_buffer[kMaxSharedBytes + kRedZoneBytes];
    std::vector<char> static_copy; // while another block runs
    // Shared memory as TMA and wgmma see it, by address. Ordinary stores get here only through a proxy fence.
    std::vector<char> async_view;
    bool fence_pending;
} places[kMaxResidentBlocks];
Place *current;

void update_async_view() {
    for (const Region *part : {&dynamic_part, &static_part})
        memcpy(&current->async_view[part->address], part->start, part->bytes);
    current->fence_pending = false;
}

int find_tls_segment(dl_phdr_info *module, size_t, void *variable) {
    for (int i = 0; i < module->dlpi_phnum; ++i) {
        const Span tls{module->dlpi_tls_data, module->dlpi_phdr[i].p_memsz};
        if (module->dlpi_phdr[i].p_type != PT_TLS || !tls.contains(variable))
            continue;
        static_part = {static_cast<char *>(module->dlpi_tls_data), tls.bytes,
                       uint32_t(kStaticBase + uintptr_t(tls.start) % 1024)};
        return 1;
    }
    return 0;
}

} // namespace

SharedMemory::SharedMemory(const Launch &launch) {
    if (!dl_iterate_phdr(find_tls_segment, const_cast<void *>(launch.module_tls)))
        fail("cannot locate static shared memory");
    host_tls_.assign(static_part.start, static_part.start + static_part.bytes);
    dynamic_part.bytes = launch.dynamic_shared_bytes;
}

SharedMemory::~SharedMemory() { std::copy(host_tls_.begin(), host_tls_.end(), static_part.start); }

void SharedMemory::switch_to(int place) {
    if (current)
        current->static_copy.assign(static_part.start, static_part.start + static_part.bytes);
    current = &places[place];
    dynamic_part.start = current->dynamic_buffer;
}

void SharedMemory::resume_block(int place) {
    if (current == &places[place])
        return;
    switch_to(place);
    std::copy(current->static_copy.begin(), current->static_copy.end(), static_part.start);
}

void SharedMemory::begin_block(int place) {
    switch_to(place);
    current->async_view.resize(static_part.address + static_part.bytes);
    memset(static_part.start, kPoison, static_part.bytes);
    memset(dynamic_part.start, kPoison, dynamic_part.bytes + kRedZoneBytes);
    ASAN_POISON_MEMORY_REGION(dynamic_part.start + dynamic_part.bytes,
                              sizeof current->dynamic_buffer - dynamic_part.bytes);
    update_async_view();
}

void SharedMemory::end_block() {
    ASAN_UNPOISON_MEMORY_REGION(dynamic_part.start, sizeof current->dynamic_buffer);
    if (!is_poison(dynamic_part.start + dynamic_part.bytes, kRedZoneBytes))
        fail("write past the %zu bytes of dynamic shared memory", dynamic_part.bytes);
    current = nullptr;
}

size_t SharedMemory::static_bytes_written() const {
    return static_part.bytes - std::count(static_part.start, static_part.start + static_part.bytes, char(kPoison));
}

void *dynamic_shared() { return dynamic_part.start; }

bool is_shared(const volatile void *pointer) {
    return Span{dynamic_part.start, dynamic_part.bytes}.contains(pointer) ||
           Span{static_part.start, static_part.bytes}.contains(pointer);
}

uint32_t shared_address(const void *pointer) {
    for (const Region *part : {&dynamic_part, &static_part})
        if (Span{part->start, part->bytes + 1}.contains(pointer))
            return part->address + (uintptr_t(pointer) - uintptr_t(part->start));
    fail("%p is not in this block's shared memory", pointer);
}

char *shared_pointer(const char *what, uint32_t address, size_t bytes, size_t alignment) {
    check_aligned(what, address, alignment);
    const Region &part = address < kStaticBase ? dynamic_part : static_part;
    if (address < part.address || address - part.address + bytes > part.bytes)
        fail("%s: shared address 0x%x is out of bounds (the dynamic part is 0x%x to 0x%zx)", what, address,
             kDynamicBase, kDynamicBase + dynamic_part.bytes);
    return part.start + (address - part.address);
}

void fence_proxy_async() {
    current->fence_pending = true;
    sleep({[] { return true; }, [] { return "are in a fence"; }}); // lets the warp's lanes share one update
    if (current->fence_pending)
        update_async_view();
}

const char *async_read(const char *what, uint32_t address) {
    const char *chunk = shared_pointer(what, address, 16, 16);
    if (memcmp(&current->async_view[address], chunk, 16))
        fail("%s: shared address 0x%x was written with no fence_proxy_async after it", what, address);
    return chunk;
}

void async_write(const char *what, uint32_t address, const void *chunk) {
    memcpy(shared_pointer(what, address, 16, 16), chunk, 16);
    memcpy(&current->async_view[address], chunk, 16);
}

} // namespace cudasim
