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
            entries[2 * position * pairs + pair] = (float)(rotary->multiplier * cos((double)position * frequency));
            entries[(2 * position + 1) * pairs + pair] =
                (float)(rotary->multiplier * sin((double)position * frequency));
        }
    }
    mg_hold(&rotary->table, mg_to_device(table, device));
    return rotary->table;
}

mg_tensor *mg_rotary_table(mg_rotary *rotary, int size, const mg_batch *batch, mg_device *device) {
    const int64_t channels = 2 * mg_numel(rotary->frequencies) * rotary->axes;
    if (channels > size)
        return mg_fail(MG_EVALUE, "rotary: %" PRId64 " channels are to be rotated, but a head has %d", channels, size);
    if (rotary->axes > batch->axes)
        return mg_fail(MG_EVALUE, "rotary: the model needs %d rows of position ids, but got %d", rotary->axes,
                       batch->axes);
    return table_for(rotary, batch, device);
}

/* Each group has `stride` heads, and its first `heads` are rotated. */
static mg_rotary_args arguments(const mg_tensor *x, int groups, int heads, int stride, mg_rotation rotation, int axis) {
    const int pairs = (int)mg_cols(rotation.table);
    const int64_t size = mg_cols(x) / groups / stride;
    return (mg_rotary_args){
        .dtype = x->dtype,
        .x = {mg_data(x), mg_cols(x), stride * size, size},
        .tokens = mg_rows(x),
        .groups = groups,
        .heads = heads,
        .first_channel = 2 * pairs * axis,
        .pairs = pairs,
        .interleaved = rotation.interleaved,
        .inverse = rotation.inverse,
        .positions = mg_data_at(rotation.positions, axis * mg_rows(x)),
        .table = mg_data(rotation.table),
    };
}

int mg_rotate_heads(mg_tensor *x, int heads, int first_channel, mg_rotation rotation) {
    for (int axis = 0; mg_numel(x) && axis < rotation.axes; axis++) {
        mg_rotary_args args = arguments(x, 1, heads, heads, rotation, axis);
        args.first_channel += first_channel;
        if (mg_kernels_of(x)->rotary(&args) < 0)
            return -1;
    }
    return 0;
}

mg_rotary_args mg_rotary_args_of(const mg_tensor *qkv, mg_head_layout heads, mg_rotation rotation, int axis) {
    return arguments(qkv, heads.groups, heads.heads_per_group + 1, heads.heads_per_group + 2, rotation, axis);
}

mg_tensor *mg_apply_rotary(mg_tensor *qkv, mg_head_layout heads, mg_rotary *rotary, const mg_batch *batch) {
    if (mg_expect_tokens("rotary", qkv, batch, mg_qkv_width(heads)) < 0)
        return NULL;
    const mg_tensor *table = mg_rotary_table(rotary, heads.head_size, batch, mg_device_of(qkv));
    mg_tensor *out = table ? mg_detach(mg_writable(qkv)) : NULL;
    const mg_rotation rotation = {table, batch->positions, rotary->axes, rotary->interleaved};
    for (int axis = 0; out && mg_numel(out) && axis < rotary->axes; axis++) {
        const mg_rotary_args args = mg_rotary_args_of(out, heads, rotation, axis);
        if (mg_kernels_of(out)->rotary(&args) < 0)
            return NULL;
    }
    return out;
}
