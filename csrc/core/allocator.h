/* A caching allocator: best fit in segments that are kept, split and joined again. All work is on one stream, so a
 * block may be reused as soon as the host has let go of it. */
#pragma once
#include "error.h"

typedef struct mg_block {
    char *data;
    size_t bytes;
    bool is_free, is_small;
    struct mg_block *before, *after;       /* neighbours in the segment */
    struct mg_block *previous, *next_free; /* the free list */
} mg_block;

typedef struct {
    const mg_kernels *kernels;
    const char *device_name;
    mg_block *free_blocks;
    size_t live, peak, reserved, peak_reserved; /* bytes */
    size_t blocks, driver_calls;
    size_t limit;                 /* on reserved bytes; 0 for none */
    size_t optional, peak_needed; /* the live bytes that drop_optional would free, and the peak of the others */
    void (*drop_optional)(void);
} mg_allocator;

mg_block *mg_allocate(mg_allocator *allocator, size_t bytes);
void mg_deallocate(mg_allocator *allocator, mg_block *block);
/* Gives every wholly free segment back to the driver. */
void mg_empty_cache(mg_allocator *allocator);
