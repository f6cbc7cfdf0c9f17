// Lets test_tile_order.py call the kernels' own TileOrder. `ranges` is [2, tokens]; `pairs` receives [count, 2].
#include "kernels/cuda/attention/tile_order.cuh"

using attention::TileOrder;

extern "C" void list_tiles(const int32_t *ranges, int tokens, int heads, int size, bool by_heads, int32_t *pairs) {
    mg_attention_args a = {};
    a.queries = a.keys = tokens;
    a.host_ranges = {ranges, ranges + tokens};
    const TileOrder order = by_heads ? TileOrder::by_heads(a, heads, 128)
                                     : TileOrder::by_sequences(a, heads, 128, size, TileOrder::SECTION_MEGABYTES);
    for (int number = 0; number < order.count(); number++) {
        *pairs++ = order[number].head;
        *pairs++ = order[number].tile;
    }
}
