/* RoPE (rotary position embedding). The angles are computed on the host in double precision, once for each position. */
#include <inttypes.h>
#include <string.h>

#include "attention.h"

static mg_tensor *table_for(mg_rotary *rotary, const mg_batch *batch, mg_device *device) {
    if (rotary->table && rotary->table->shape.dim[0] >= batch->position_end && mg_device_of(rotary->table) == device)
        return rotary->table;
    int64_t positions = 64;
    while (positions < batch->position_end)
        positions *= 2;
    const int64_t pairs = mg_numel(rotary->frequencies);
    mg_tensor *table = mg_empty(&mg_cpu, MG_F32, MG_SHAPE(positions, 2, pairs));
    float *entries = mg_data(table);
    for (int64_t pair = 0; table && pair < pairs; pair++) {
        double frequency;
        memcpy(&frequency, mg_data_at(rotary->frequencies, pair), sizeof frequency);
        for (int64_t position = 0; position < positions; position++) {
            entries[2 * position * pairs + pair] = (float)cos((double)position * frequency);
            entries[(2 * position + 1) * pairs + pair] = (float)sin((double)position * frequency);
        }
    }
    mg_hold(&rotary->table, mg_to_device(table, device));
    return rotary->table;
}

mg_rotary_args mg_rotary_args_of(const mg_tensor *qkv, mg_head_layout heads, const mg_tensor *table,
                                 const mg_tensor *positions, int axis, bool interleaved) {
    const int pairs = (int)mg_cols(table);
    const int64_t size = heads.head_size;
    return (mg_rotary_args){
        .dtype = qkv->dtype,
        .x = {mg_data(qkv), mg_cols(qkv), (heads.heads_per_group + 2) * size, size},
        .tokens = mg_rows(qkv),
        .groups = heads.groups,
        .heads = heads.heads_per_group + 1, /* the queries and the key */
        .first_channel = 2 * pairs * axis,
        .pairs = pairs,
        .interleaved = interleaved,
        .positions = mg_data_at(positions, axis * mg_rows(qkv)),
        .table = mg_data(table),
    };
}

mg_tensor *mg_apply_rotary(mg_tensor *qkv, mg_head_layout heads, mg_rotary *rotary, const mg_batch *batch) {
    if (mg_expect_tokens("rotary", qkv, batch, mg_qkv_width(heads)) < 0)
        return NULL;
    const int64_t channels = 2 * mg_numel(rotary->frequencies) * rotary->axes;
    if (channels > heads.head_size)
        return mg_fail(MG_EVALUE, "rotary: %" PRId64 " channels are to be rotated, but a head has %d", channels,
                       heads.head_size);
    if (rotary->axes > batch->axes)
        return mg_fail(MG_EVALUE, "rotary: the model needs %d rows of position ids, but got %d", rotary->axes,
                       batch->axes);
    mg_tensor *table = table_for(rotary, batch, mg_device_of(qkv)), *out = mg_detach(mg_writable(qkv));
    if (!table || !out)
        return NULL;
    for (int axis = 0; mg_numel(out) && axis < rotary->axes; axis++) {
        const mg_rotary_args args = mg_rotary_args_of(out, heads, table, batch->positions, axis, rotary->interleaved);
        if (mg_kernels_of(out)->rotary(&args) < 0)
            return NULL;
    }
    return out;
}
