/* The CPU backend's table, its memory allocation and its clock. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>

#include "cpu.h"

#ifdef __SANITIZE_ADDRESS__
enum { UNCACHED = true };
#else
enum { UNCACHED = false };
#endif
enum { HUGE_PAGE = 2 << 20 };

const mg_core_api *core;
static size_t mapped;

/* The number after `label` in a file, or else the fallback. */
static size_t read_number(const char *path, const char *label, size_t fallback) {
    FILE *file = fopen(path, "r");
    char line[128], *end;
    const size_t skip = strlen(label);
    while (file && fgets(line, sizeof line, file)) {
        const size_t number = strncmp(line, label, skip) ? 0 : strtoull(line + skip, &end, 10);
        if (number && end != line + skip) {
            fallback = number;
            break;
        }
    }
    if (file)
        fclose(file);
    return fallback;
}

/* Linux overcommits memory, and kills the process that then uses it. Checking first gives an error message instead. */
static bool fits(size_t bytes) {
    const size_t available_kib =
        read_number("/proc/meminfo", "MemAvailable:", SIZE_MAX >> 12) + read_number("/proc/meminfo", "SwapFree:", 0);
    return bytes >> 10 <= available_kib && mapped + bytes <= read_number("/sys/fs/cgroup/memory.max", "", SIZE_MAX);
}

static void *allocate(size_t bytes) {
    void *data = NULL;
    if (UNCACHED)
        return posix_memalign(&data, MG_ALIGNMENT, bytes) ? NULL : data;
    char *region = fits(bytes)
                       ? mmap(NULL, bytes + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
                       : MAP_FAILED;
    if (region == MAP_FAILED)
        return NULL;
    const size_t skipped = -(uintptr_t)region % HUGE_PAGE;
    munmap(region, skipped);
    munmap(region + skipped + bytes, HUGE_PAGE - skipped);
    madvise(region + skipped, bytes, MADV_HUGEPAGE);
    mapped += bytes;
    return region + skipped;
}

static void release(void *data, size_t bytes) {
    if (UNCACHED) {
        free(data);
    } else {
        munmap(data, bytes);
        mapped -= bytes;
    }
}

static int copy(void *to, const void *from, size_t bytes) {
    memcpy(to, from, bytes);
    return 0;
}

static int synchronize(void) { return 0; }

/* The profiler's events. A CPU kernel has finished when it returns, so an event is just the current time. */
static struct timespec *events;
static int64_t event_capacity;

static int record_event(int64_t number) {
    if (number >= event_capacity) {
        struct timespec *grown = realloc(events, (size_t)(2 * number + 1) * sizeof *events);
        if (!grown)
            return core->fail(MG_EMEMORY, "out of host memory");
        events = grown;
        event_capacity = 2 * number + 1;
    }
    clock_gettime(CLOCK_MONOTONIC, events + number);
    return 0;
}

static int event_time(int64_t number, double *seconds) {
    *seconds =
        (double)(events[number].tv_sec - events->tv_sec) + 1e-9 * (double)(events[number].tv_nsec - events->tv_nsec);
    return 0;
}

#define ENTRY(name, args) .name = cpu_##name,

const mg_kernels *mg_open_backend(const mg_core_api *api, int index) {
    (void)index;
    static char description[128];
    static const mg_kernels kernels = {.description = description,
                                       .uncached = UNCACHED,
                                       .allocate = allocate,
                                       .release = release,
                                       .upload = copy,
                                       .download = copy,
                                       .synchronize = synchronize,
                                       .record_event = record_event,
                                       .event_time = event_time,
                                       MG_PORTABLE_KERNELS(ENTRY)};
    core = api;
    snprintf(description, sizeof description, "CPU, %d threads, %s vectors%s", thread_count(), MG_VECTOR_LEVEL,
             choose_bf16_instructions());
    return &kernels;
}
