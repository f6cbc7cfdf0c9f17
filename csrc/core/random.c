#include "random.h"

#include <inttypes.h>

mg_random_state mg_process_random = {.seed = 1234};
_Thread_local mg_random_state *mg_thread_random;

uint64_t mg_step_key(void) { return mg_fold_in(mg_fold_in(0, mg_random.seed), mg_random.step); }
uint64_t mg_next_key(void) { return mg_fold_in(mg_fold_in(~mg_step_key(), mg_random.sample), mg_random.draws++); }

int mg_check_dropout(const char *op, mg_dropout_state dropout, const mg_tensor *rows) {
    if (!(dropout.p >= 0 && dropout.p < 1))
        return mg_refuse(MG_EVALUE, "%s: the dropout probability is %g, expected one in [0, 1)", op, dropout.p);
    if (dropout.coords && mg_numel(dropout.coords) != mg_rows(rows))
        return mg_refuse(MG_EVALUE, "%s: the input has %" PRId64 " rows, but the batch has %" PRId64 " tokens", op,
                         mg_rows(rows), mg_numel(dropout.coords));
    if (dropout.coords && mg_device_of(dropout.coords) != mg_device_of(rows))
        return mg_refuse(MG_EVALUE, "%s: the input is on %s, but the batch is for %s", op, mg_device_of(rows)->name,
                         mg_device_of(dropout.coords)->name);
    return 0;
}

mg_dropout mg_dropout_of(mg_dropout_state dropout) {
    return (mg_dropout){(uint32_t)(dropout.p * 0x1p32), 1 / (1 - dropout.p), dropout.key, mg_data(dropout.coords),
                        dropout.legacy_mask};
}

mg_tensor *mg_random_tensor(mg_device *device, mg_shape shape, bool normal, float shift, float scale) {
    mg_tensor *out = mg_empty(device, MG_F32, shape);
    if (!out || !mg_numel(out))
        return out;
    const mg_random_args args = {normal, mg_next_key(), shift, scale, mg_data(out), mg_numel(out)};
    return device->kernels->random_fill(&args) < 0 ? NULL : out;
}
