/* A caching allocator. It keeps the segments that it gets from the driver, and splits and coalesces blocks in them, by
 * best fit. All work is on one stream, so a block may be reused as soon as the host has freed it.
 *
 * A CUDA graph goes on using the blocks that were freed during its capture. So those come from the graph pool: segments
 * that only captures get, and that are kept while any graph exists. Graphs run one at a time, so they can share it. */
#pragma once
#include "error.h"

typedef struct mg_block {
    char *data;
    size_t bytes;
    bool is_free, is_small, is_pooled;
    struct mg_block *before, *after;       /* adjacent blocks in the segment */
    struct mg_block *previous, *next_free; /* the free list */
} mg_block;

typedef struct {
    const mg_kernels *kernels;
    const char *device_name;
    mg_block *free_blocks;
    size_t live, peak, reserved, peak_reserved; /* bytes */
    size_t blocks, driver_calls;
    size_t limit;                  /* on reserved bytes; 0 for none */
    size_t evictable, peak_needed; /* the live bytes that `evict` would free, and the peak of the others */
    void (*evict)(void);
    bool is_capturing;
    size_t graphs, pooled_blocks; /* how many exist, and how many blocks of the graph pool are in use */
} mg_allocator;

mg_block *mg_allocate(mg_allocator *allocator, size_t bytes);
void mg_deallocate(mg_allocator *allocator, mg_block *block);
/* Returns every unused segment to the driver. Does nothing during a capture, when CUDA forbids that. */
void mg_empty_cache(mg_allocator *allocator);
