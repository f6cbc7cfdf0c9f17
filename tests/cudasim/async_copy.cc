// cp.async, bulk copies and TMA. A load poisons its destination when it is issued and delivers at its wait. A store
// reads its source at the first wait that covers it, and reaches global memory at bulk_wait or when the kernel ends.
// Touching a buffer at any time in between therefore shows in the results.
#include <algorithm>

#include "block.h"
#include "memory.h"
#include "tensor_map.h"

namespace cudasim {
namespace {

std::vector<BulkStore> abandoned;

Pieces split_range(const char *what, const void *shared, const void *global, int bytes) {
    if (bytes <= 0 || bytes % 16)
        fail("%s: %d bytes is not a positive multiple of 16", what, bytes);
    check_global(what, global, bytes, 16);
    const uint32_t address = shared_address(shared);
    shared_pointer(what, address, bytes, 16);
    Pieces pieces;
    for (int i = 0; i < bytes; i += 16)
        pieces.push_back({address + i, 16, static_cast<char *>(const_cast<void *>(global)) + i});
    return pieces;
}

TensorMap decode(const char *what, const CUtensorMap &opaque, int rank) {
    TensorMap map;
    memcpy(&map, &opaque, sizeof map);
    if (map.tag != kTensorMapTag)
        fail("%s: the tensor map was never encoded", what);
    if (map.rank != rank)
        fail("%s: %d coordinates for a tensor map of rank %d", what, rank, map.rank);
    return map;
}

Pieces split_box(const char *what, const void *shared, const TensorMap &map, const int *at) {
    const uint32_t address = shared_address(shared);
    check_aligned(what, address, 128);
    const int64_t first = at[0] * map.strides[0], row_bytes = map.box[0] * map.strides[0],
                  end = map.sizes[0] * map.strides[0];
    if (first % 16)
        fail("%s: inner coordinate %d is misaligned: needs a multiple of 16 bytes", what, at[0]);
    const int pitch = std::max<int>(row_bytes, map.swizzle_bytes);
    int rows = 1;
    for (int d = 1; d < map.rank; ++d)
        rows *= map.box[d];
    Pieces pieces;
    for (int row = 0; row < rows; ++row) {
        int64_t offset = 0;
        bool inside = true;
        for (int d = 1, rest = row; d < map.rank; rest /= map.box[d++]) {
            const int64_t coordinate = int64_t{at[d]} + rest % map.box[d];
            inside &= coordinate >= 0 && coordinate < map.sizes[d];
            offset += coordinate * map.strides[d];
        }
        for (int64_t x = first; x < first + row_bytes; x += 16) {
            const int valid_bytes = inside && x >= 0 ? std::clamp<int64_t>(end - x, 0, 16) : 0;
            char *global = valid_bytes ? map.base + offset + x : nullptr;
            check_global(what, global, valid_bytes, 16);
            pieces.push_back(
                {swizzle_address(address + row * pitch + (x - first), map.swizzle_bytes), valid_bytes, global});
        }
    }
    return pieces;
}

void issue_load(const char *what, Pieces pieces, uint64_t *bar) {
    const int64_t poison[2] = {-1, -1};
    for (const Piece &piece : pieces) {
        async_write(what, piece.shared, poison);
        note_bulk_read(what, piece.global, piece.valid_bytes);
    }
    attach_load(bar, [what, pieces = std::move(pieces)] {
        for (const Piece &piece : pieces) {
            char chunk[16] = {};
            std::copy_n(piece.global, piece.valid_bytes, chunk);
            async_write(what, piece.shared, chunk);
        }
        return 16 * pieces.size();
    });
}

void issue_store(const char *what, Pieces pieces, bool add) {
    for (Piece &piece : pieces) {
        async_read(what, piece.shared); // the source must be ready now, too
        if (!piece.valid_bytes)
            continue;
        piece.valid_bytes = 16; // the hardware clips stores by whole pieces
        check_global(what, piece.global, 16, 16);
        note_bulk_write(what, piece.global, 16);
    }
    self->bulk_stores.issue({what, std::move(pieces), add, {}});
}

void read_source(BulkStore &store) {
    if (!store.data.empty())
        return;
    store.data.resize(16 * store.pieces.size());
    for (size_t i = 0; i < store.pieces.size(); ++i)
        memcpy(&store.data[16 * i], async_read(store.name, store.pieces[i].shared), 16);
}

void write_target(const BulkStore &store) {
    const char *chunk = store.data.data();
    for (const Piece &piece : store.pieces) {
        if (!store.add)
            std::copy_n(chunk, piece.valid_bytes, piece.global);
        for (int i = 0; store.add && i < piece.valid_bytes / 4; ++i)
            reinterpret_cast<float *>(piece.global)[i] += reinterpret_cast<const float *>(chunk)[i];
        chunk += 16;
    }
}

void deliver(const CpAsync &copy) {
    memset(copy.shared, 0, copy.bytes);
    if (copy.valid_bytes)
        memcpy(copy.shared, copy.global, copy.valid_bytes);
}

} // namespace

void cp_async(void *shared, const void *global, int bytes, int valid_bytes) {
    if (valid_bytes < 0 || valid_bytes > bytes)
        fail("cp_async: %d valid bytes of %d", valid_bytes, bytes);
    check_global("cp_async", global, valid_bytes, bytes);
    note_read("cp_async", global, valid_bytes);
    memset(shared_pointer("cp_async", shared_address(shared), bytes, bytes), kPoison, bytes);
    self->cp_asyncs.issue({shared, global, bytes, valid_bytes});
}
void cp_async_commit() { self->cp_asyncs.commit(); }
void cp_async_wait(int pending) {
    while (self->cp_asyncs.due(pending))
        deliver(self->cp_asyncs.pop());
}
// The copies count as one expected byte, which keeps the phase open until they are delivered.
void cp_async_arrive(uint64_t *bar) {
    std::vector<CpAsync> copies;
    while (!self->cp_asyncs.in_flight.empty())
        copies.push_back(self->cp_asyncs.pop());
    attach_load(bar, [copies = std::move(copies)] { return std::for_each(copies.begin(), copies.end(), deliver), 1; });
    mbarrier_update(bar, 1, 1);
}

void tma_load(void *shared, const CUtensorMap &map, const int *at, int rank, uint64_t *bar) {
    issue_load("tma_load", split_box("tma_load", shared, decode("tma_load", map, rank), at), bar);
}
void tma_store(const CUtensorMap &opaque, const int *at, int rank, const void *shared, bool add) {
    const char *what = add ? "tma_reduce_add" : "tma_store";
    const TensorMap map = decode(what, opaque, rank);
    if (*std::min_element(at, at + rank) < 0)
        fail("%s: negative coordinate", what);
    if (add && map.type != CU_TENSOR_MAP_DATA_TYPE_FLOAT32)
        fail("%s: only fp32 is modelled", what);
    issue_store(what, split_box(what, shared, map, at), add);
}
void bulk_load(void *shared, const void *global, int bytes, uint64_t *bar) {
    issue_load("bulk_load", split_range("bulk_load", shared, global, bytes), bar);
}
void bulk_store(void *global, const void *shared, int bytes, bool add) {
    const char *what = add ? "bulk_reduce_add" : "bulk_store";
    issue_store(what, split_range(what, shared, global, bytes), add);
}
void bulk_commit() { self->bulk_stores.commit(); }
void bulk_wait_read(int pending) {
    if (self->bulk_stores.due(pending))
        let_others_run_ahead();
    for (auto &[group, store] : self->bulk_stores.in_flight)
        if (group < self->bulk_stores.open_group - pending)
            read_source(store);
}
void bulk_wait(int pending) {
    bulk_wait_read(pending);
    while (self->bulk_stores.due(pending)) {
        const BulkStore store = self->bulk_stores.pop();
        write_target(store);
        note_bulk_write_finished(store.pieces);
    }
}

void abandon_bulk_stores(Thread &thread) {
    while (!thread.bulk_stores.in_flight.empty()) {
        abandoned.push_back(thread.bulk_stores.pop());
        if (abandoned.back().data.empty())
            fail("thread %d ended with a store in flight: no bulk_commit and bulk_wait_read", thread.id);
    }
}
void finish_abandoned_stores() {
    for (const BulkStore &store : abandoned)
        write_target(store);
    abandoned.clear();
}

} // namespace cudasim
