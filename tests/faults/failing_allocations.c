/* Linked into a copy of megac._C with --wrap for each function here. It counts the core's allocations, of host memory
 * and of tensors' blocks, and fails those that the test has chosen. */
#include <stdatomic.h>
#include <stdlib.h>

#include "csrc/core/allocator.h"

/* The test sets `calls` to 0, and those from `first_failure` to `last_failure` fail. */
_Atomic long calls, first_failure, last_failure, failed_blocks, live;

void *__real_malloc(size_t bytes);
void *__real_calloc(size_t count, size_t size);
void *__real_realloc(void *memory, size_t bytes);
void __real_free(void *memory);
mg_block *__real_mg_allocate(mg_allocator *allocator, size_t bytes);

static bool fails(void) {
    const long number = ++calls;
    return first_failure <= number && number <= last_failure;
}

static void *counted(void *memory) {
    live += memory != NULL;
    return memory;
}

void *__wrap_malloc(size_t bytes) { return fails() ? NULL : counted(__real_malloc(bytes)); }

void *__wrap_calloc(size_t count, size_t size) { return fails() ? NULL : counted(__real_calloc(count, size)); }

void *__wrap_realloc(void *memory, size_t bytes) {
    if (!memory)
        return __wrap_malloc(bytes);
    return fails() ? NULL : __real_realloc(memory, bytes);
}

void __wrap_free(void *memory) {
    live -= memory != NULL;
    __real_free(memory);
}

mg_block *__wrap_mg_allocate(mg_allocator *allocator, size_t bytes) {
    if (!fails())
        return __real_mg_allocate(allocator, bytes);
    failed_blocks++;
    return mg_fail(MG_EMEMORY, "out of memory on %s", allocator->device_name);
}
