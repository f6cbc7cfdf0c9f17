#include "random.h"

#include <inttypes.h>

mg_random_state mg_process_random = {.seed = 1234};
_Thread_local mg_random_state *mg_thread_random;

uint64_t mg_step_key(void) { return mg_fold(mg_fold(0, mg_random.seed), mg_random.step); }
uint64_t mg_next_key(void) { return mg_fold(mg_fold(~mg_step_key(), mg_random.sample), mg_random.draws++); }

int mg_check_noise(const char *op, mg_noise noise, const mg_tensor *rows) {
    if (!(noise.p >= 0 && noise.p < 1))
        return mg_refuse(MG_EVALUE, "%s: the dropout probability is %g, expected one in [0, 1)", op, noise.p);
    if (noise.place && mg_numel(noise.place) != mg_rows(rows))
        return mg_refuse(MG_EVALUE, "%s: the input has %" PRId64 " rows, but the batch has %" PRId64 " tokens", op,
                         mg_rows(rows), mg_numel(noise.place));
    if (noise.place && mg_device_of(noise.place) != mg_device_of(rows))
        return mg_refuse(MG_EVALUE, "%s: the input is on %s, but the batch is for %s", op, mg_device_of(rows)->name,
                         mg_device_of(noise.place)->name);
    return 0;
}

mg_dropout mg_dropout_of(mg_noise noise) {
    return (mg_dropout){(uint32_t)(noise.p * 0x1p32), 1 / (1 - noise.p), noise.key, mg_data(noise.place),
                        noise.legacy_mask};
}

mg_tensor *mg_draw(mg_device *device, mg_shape shape, bool normal, float shift, float scale) {
    mg_tensor *out = mg_empty(device, MG_F32, shape);
    if (!out || !mg_numel(out))
        return out;
    const mg_random_args args = {normal, mg_next_key(), shift, scale, mg_data(out), mg_numel(out)};
    return device->kernels->random_fill(&args) < 0 ? NULL : out;
}
