/* A device that has unlimited memory and computes nothing. `megac plan` runs the real training step on it instead of a
 * GPU, and reads the allocator's counters. Its addresses point to no memory, and every download is zeros. */
#include <string.h>

#include "kernels/kernels.h"

static void *allocate(size_t bytes) {
    static uintptr_t next = MG_ALIGNMENT;
    if (bytes > INTPTR_MAX - next)
        return NULL;
    next += bytes;
    return (void *)(next - bytes); // NOLINT(performance-no-int-to-ptr)
}

static void release(void *data, size_t bytes) { (void)data, (void)bytes; }
static int upload(void *to, const void *host, size_t bytes) { return (void)to, (void)host, (void)bytes, 0; }
static int download(void *host, const void *from, size_t bytes) { return (void)from, memset(host, 0, bytes), 0; }
static int synchronize(void) { return 0; }

#define NO_OP(name, args) \
    static int dry_##name(const args *a) { return (void)a, 0; }
MG_KERNELS(NO_OP)

#define ENTRY(name, args) .name = dry_##name,
static const mg_kernels kernels = {.description = "dry",
                                   .has_fusions = true,
                                   .allocate = allocate,
                                   .release = release,
                                   .upload = upload,
                                   .download = download,
                                   .synchronize = synchronize,
                                   MG_KERNELS(ENTRY)};

const mg_kernels *mg_open_backend(const mg_core_api *core, int index) { return (void)core, (void)index, &kernels; }
