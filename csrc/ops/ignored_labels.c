/* The labels are on the host, so the rows that count are gathered before the head without a wait for the device. */
#include "ignored_labels.h"

static int64_t count_ignored(const mg_tensor *labels) {
    const int64_t *values = mg_data(labels);
    int64_t count = 0;
    for (int64_t i = 0, end = mg_numel(labels); i < end; i++)
        count += values[i] == MG_IGNORED_LABEL;
    return count;
}

mg_tensor *mg_lm_head_loss_of_targets(mg_tensor *x, mg_lm_head head, mg_tensor *labels, int64_t size,
                                      mg_vocab_range vocab) {
    if (labels && (labels->dtype == MG_I64 || labels->dtype == MG_I32))
        labels = mg_as_dtype(mg_to_device(labels, &mg_cpu), MG_I64);
    if (!x || !labels)
        return NULL;
    const int64_t rows = mg_numel(labels), ignored = labels->dtype == MG_I64 ? count_ignored(labels) : 0;
    if (!ignored)
        return mg_lm_head_loss(x, head, mg_checked_indices("label", labels, size), vocab);
    if (mg_expect("head", "the tensor of labels", labels, mg_row_shape(x), labels) < 0)
        return NULL;

    mg_tensor *kept = mg_empty(&mg_cpu, MG_I32, MG_SHAPE(rows - ignored));
    mg_tensor *places = mg_empty(&mg_cpu, MG_I32, MG_SHAPE(rows)), *in_range = mg_empty_like(labels);
    if (!kept || !places || !in_range)
        return NULL;
    const int64_t *values = mg_data(labels);
    int64_t *replaced = mg_data(in_range); /* with 0 for ignored labels, so that an error names the right position */
    int32_t *row_of = mg_data(kept), *place_of = mg_data(places), count = 0;
    for (int32_t row = 0; row < rows; row++) {
        const bool is_kept = values[row] != MG_IGNORED_LABEL;
        replaced[row] = is_kept ? values[row] : 0;
        place_of[row] = is_kept ? count : -1;
        if (is_kept)
            row_of[count++] = row;
    }
    mg_tensor *targets = mg_take_rows(mg_reshape(mg_checked_indices("label", in_range, size), MG_SHAPE(rows)), kept, 1);
    mg_tensor *kept_x = mg_permute_rows(mg_reshape(x, MG_SHAPE(rows, mg_cols(x))), kept, places);
    return mg_reshape(mg_permute_rows(mg_lm_head_loss(kept_x, head, targets, vocab), places, kept), labels->shape);
}
