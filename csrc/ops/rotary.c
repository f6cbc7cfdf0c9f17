/* Rotary positions. Angles are formed in double precision on the host, once for each position. */
#include <inttypes.h>
#include <string.h>

#include "fused.h"

typedef struct {
    mg_head_layout heads;
    int axes;
    bool interleaved;
} rotary_attrs;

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

static int turn(mg_tensor *qkv, rotary_attrs attrs, const mg_tensor *table, const mg_tensor *positions, bool inverse) {
    const int pairs = (int)mg_cols(table);
    for (int axis = 0; qkv && mg_numel(qkv) && axis < attrs.axes; axis++) {
        const mg_rotary_args args = {
            qkv->dtype,
            mg_heads_from(qkv, attrs.heads, 0),
            mg_rows(qkv),
            attrs.heads.groups,
            attrs.heads.heads_per_group + 1,
            2 * pairs * axis,
            pairs,
            attrs.interleaved,
            inverse,
            mg_data_at(positions, axis * mg_rows(qkv)),
            mg_data(table),
        };
        if (mg_kernels_of(qkv)->rotary(&args) < 0)
            return -1;
    }
    return qkv ? 0 : -1;
}

static int rotate_backward(mg_node *n) {
    mg_tensor *grad = mg_writable(n->grad[0]);
    return turn(grad, *(rotary_attrs *)n->attrs, n->saved[0], n->saved[1], true) < 0 ? -1 : mg_send(n, 0, grad);
}

mg_tensor *mg_rotate(mg_tensor *qkv, mg_head_layout heads, mg_rotary *rotary, const mg_batch *batch) {
    if (mg_expect_tokens("rotary", qkv, batch, mg_qkv_width(heads)) < 0)
        return NULL;
    const int64_t channels = 2 * mg_numel(rotary->frequencies) * rotary->axes;
    if (channels > heads.head_size)
        return mg_fail(MG_EVALUE, "rotary: %" PRId64 " channels turn, but a head has %d", channels, heads.head_size);
    if (rotary->axes > batch->axes)
        return mg_fail(MG_EVALUE, "rotary: the model turns by %d rows of position ids, but got %d", rotary->axes,
                       batch->axes);
    const rotary_attrs attrs = {heads, rotary->axes, rotary->interleaved};
    mg_tensor *table = table_for(rotary, batch, mg_device_of(qkv)), *out = mg_detach(mg_writable(qkv));
    if (!table || turn(out, attrs, table, batch->positions, false) < 0)
        return NULL;
    return mg_record(out, &(mg_op){"rotary", rotate_backward, {qkv}, {table, batch->positions}, MG_ATTRS(attrs)});
}
