#include "allocator.h"

#include <stdlib.h>

/* Small blocks have segments of their own, so that a long-lived scalar never pins a large one. */
enum { SMALL_BYTES = 256 << 10, SEGMENT_BYTES = 2 << 20 };

static void add_to_free_list(mg_allocator *allocator, mg_block *block) {
    block->is_free = true;
    block->previous = NULL;
    block->next_free = allocator->free_blocks;
    if (block->next_free)
        block->next_free->previous = block;
    allocator->free_blocks = block;
}

static void remove_from_free_list(mg_allocator *allocator, mg_block *block) {
    block->is_free = false;
    if (block->previous)
        block->previous->next_free = block->next_free;
    else
        allocator->free_blocks = block->next_free;
    if (block->next_free)
        block->next_free->previous = block->previous;
}

static mg_block *take_best_fit(mg_allocator *allocator, size_t bytes, bool is_small) {
    mg_block *best = NULL;
    for (mg_block *block = allocator->free_blocks; block && !(best && best->bytes == bytes); block = block->next_free)
        if (block->is_small == is_small && block->is_pooled == allocator->is_capturing && block->bytes >= bytes &&
            (!best || block->bytes < best->bytes))
            best = block;
    if (best)
        remove_from_free_list(allocator, best);
    return best;
}

static void *driver_allocate(mg_allocator *allocator, size_t bytes) {
    if (allocator->limit && allocator->reserved + bytes > allocator->limit)
        return NULL;
    allocator->driver_calls++;
    return allocator->kernels->allocate(bytes);
}

static bool is_releasable(const mg_allocator *allocator, const mg_block *block) {
    return !block->before && !block->after && !allocator->is_capturing && !(block->is_pooled && allocator->graphs);
}

static void release_segment(mg_allocator *allocator, mg_block *block) {
    remove_from_free_list(allocator, block);
    allocator->kernels->release(block->data, block->bytes);
    allocator->reserved -= block->bytes;
    free(block);
}

/* When a step has a few more tokens than any before, no cached segment fits. A GPU empties its cache once it is full,
 * but the host gives no such sign. So there a new segment replaces an unused one that is a little smaller. */
static void release_outgrown_segment(mg_allocator *allocator, size_t bytes) {
    for (mg_block *block = allocator->free_blocks; block; block = block->next_free) {
        if (!block->is_small && is_releasable(allocator, block) && block->bytes >= bytes - bytes / 4) {
            release_segment(allocator, block);
            return;
        }
    }
}

static mg_block *new_segment(mg_allocator *allocator, size_t bytes, bool is_small) {
    mg_block *block = mg_calloc(1, sizeof *block);
    if (!block)
        return NULL;
    if (!is_small && !allocator->kernels->memory_bytes)
        release_outgrown_segment(allocator, bytes);
    void *data = driver_allocate(allocator, bytes);
    if (!data) {
        mg_empty_cache(allocator);
        data = driver_allocate(allocator, bytes);
    }
    if (!data) {
        free(block);
        return mg_fail(MG_EMEMORY, "out of memory on %s: %.1f MiB more are needed, with %.1f MiB in use",
                       allocator->device_name, (double)bytes / 0x1p20, (double)allocator->live / 0x1p20);
    }
    *block = (mg_block){.data = data, .bytes = bytes, .is_small = is_small, .is_pooled = allocator->is_capturing};
    allocator->reserved += bytes;
    if (allocator->reserved > allocator->peak_reserved)
        allocator->peak_reserved = allocator->reserved;
    return block;
}

/* Frees the part of the block past `bytes`. If there is no host memory for that part's header, the block stays
 * larger. */
static void split_block(mg_allocator *allocator, mg_block *block, size_t bytes) {
    mg_block *rest = block->bytes > bytes ? malloc(sizeof *rest) : NULL;
    if (!rest)
        return;
    *rest = (mg_block){.data = block->data + bytes,
                       .bytes = block->bytes - bytes,
                       .is_small = block->is_small,
                       .is_pooled = block->is_pooled,
                       .before = block,
                       .after = block->after};
    if (rest->after)
        rest->after->before = rest;
    block->after = rest;
    block->bytes = bytes;
    add_to_free_list(allocator, rest);
}

/* A large block's segment is at most 3% larger than the block, and a multiple of 64 KiB. Rounding up to SEGMENT_BYTES
 * would waste a tenth of the memory of a model whose buffers are just over 3 MiB. */
static size_t segment_bytes(size_t bytes) {
    size_t step = SEGMENT_BYTES;
    while (bytes > SEGMENT_BYTES && step > bytes / 32)
        step /= 2;
    return (bytes + step - 1) / step * step;
}

mg_block *mg_allocate(mg_allocator *allocator, size_t bytes) {
    const bool cached = !allocator->kernels->uncached || allocator->is_capturing, is_small = bytes <= SMALL_BYTES;
    bytes = (size_t)mg_round_up(mg_max((int64_t)bytes, 1), cached ? MG_ALIGNMENT : 1);
    mg_block *block = take_best_fit(allocator, bytes, is_small);
    if (!block)
        block = new_segment(allocator, cached ? segment_bytes(bytes) : bytes, is_small);
    if (!block && allocator->evictable) {
        allocator->evict();
        return mg_allocate(allocator, bytes);
    }
    if (!block)
        return NULL;
    split_block(allocator, block, bytes);
    allocator->blocks++;
    allocator->pooled_blocks += block->is_pooled;
    allocator->live += block->bytes;
    if (allocator->live > allocator->peak_needed + allocator->evictable)
        allocator->peak_needed = allocator->live - allocator->evictable;
    if (allocator->live > allocator->peak)
        allocator->peak = allocator->live;
    return block;
}

static void coalesce_with_next(mg_block *block) {
    mg_block *next = block->after;
    block->bytes += next->bytes;
    block->after = next->after;
    if (block->after)
        block->after->before = block;
    free(next);
}

void mg_deallocate(mg_allocator *allocator, mg_block *block) {
    allocator->blocks--;
    allocator->pooled_blocks -= block->is_pooled;
    allocator->live -= block->bytes;
    if (block->after && block->after->is_free) {
        remove_from_free_list(allocator, block->after);
        coalesce_with_next(block);
    }
    if (block->before && block->before->is_free)
        coalesce_with_next(block->before);
    else
        add_to_free_list(allocator, block);
    if (allocator->kernels->uncached)
        mg_empty_cache(allocator);
}

void mg_empty_cache(mg_allocator *allocator) {
    for (mg_block *block = allocator->free_blocks, *next; block; block = next) {
        next = block->next_free;
        if (is_releasable(allocator, block))
            release_segment(allocator, block);
    }
}
