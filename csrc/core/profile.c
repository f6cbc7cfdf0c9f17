#include "profile.h"

#include <stdlib.h>

/* Span i lies between marks 2i and 2i + 1. */
static struct {
    mg_device *device;
    const mg_kernels *own;
    mg_kernels lent;
    mg_mamba_kernels lent_mamba;
    mg_profile_event *spans;
    int64_t count, capacity;
} profile;

static int open_span(mg_kernel_cost work) {
    if (profile.count == profile.capacity) {
        const int64_t capacity = 2 * profile.capacity + 256;
        mg_profile_event *grown = realloc(profile.spans, (size_t)capacity * sizeof(mg_profile_event));
        if (!grown)
            return mg_refuse(MG_EMEMORY, "out of host memory");
        profile.spans = grown;
        profile.capacity = capacity;
    }
    profile.spans[profile.count] = (mg_profile_event){work};
    return profile.own->record_event(2 * profile.count);
}

/* A call that fails leaves no span. */
static int close_span(int status) {
    if (status < 0 || profile.own->record_event(2 * profile.count + 1) < 0)
        return -1;
    profile.count++;
    return 0;
}

#define TIMED(table, entry, kind)                                                         \
    static int timed_##entry(const mg_##kind##_args *a) {                                 \
        return open_span(mg_work_of_##entry(a)) < 0 ? -1 : close_span((table)->entry(a)); \
    }
#define TIMED_IN_STEP(entry, kind) TIMED(profile.own, entry, kind)
#define TIMED_IN_MIXER(entry, kind) TIMED(profile.own->mamba, entry, kind)
MG_STEP_KERNELS(TIMED_IN_STEP)
MG_MIXER_KERNELS(TIMED_IN_MIXER)

static int timed_sum_squares(const float *x, int64_t n, float *total) {
    const mg_kernel_cost work = {"gradient norm", 0, (double)n * sizeof(float), {n}};
    return open_span(work) < 0 ? -1 : close_span(profile.own->sum_squares(x, n, total));
}

#define LEND_IN_STEP(entry, kind) profile.lent.entry = timed_##entry;
#define LEND_IN_MIXER(entry, kind) profile.lent_mamba.entry = timed_##entry;

int mg_start_profile(mg_device *device) {
    if (profile.device)
        return mg_refuse(MG_ESTATE, "a profile is running already");
    if (!device->kernels->record_event)
        return mg_refuse(MG_EDEVICE, "the %s back end has no clock to profile with", device->kernels->description);
    profile.own = device->kernels;
    profile.count = 0;
    if (close_span(open_span((mg_kernel_cost){"profile"})) < 0)
        return -1;
    profile.lent = *profile.own;
    profile.lent.sum_squares = timed_sum_squares;
    MG_STEP_KERNELS(LEND_IN_STEP)
    if (profile.own->mamba) {
        profile.lent_mamba = *profile.own->mamba;
        profile.lent.mamba = &profile.lent_mamba;
        MG_MIXER_KERNELS(LEND_IN_MIXER)
    }
    profile.device = device;
    device->kernels = &profile.lent;
    return 0;
}

mg_profile_event *mg_stop_profile(int64_t *count) {
    if (!profile.device)
        return mg_fail(MG_ESTATE, "no profile is running");
    const mg_kernels *kernels = profile.device->kernels = profile.own;
    mg_profile_event *spans = profile.spans;
    *count = profile.count;
    profile.device = NULL;
    profile.spans = NULL;
    profile.capacity = 0;
    int status = kernels->record_event(1) < 0 ? -1 : kernels->synchronize();
    for (int64_t i = 0; status == 0 && i < *count; i++)
        status = kernels->event_time(2 * i, &spans[i].start) < 0 ? -1 : kernels->event_time(2 * i + 1, &spans[i].end);
    if (status == 0)
        return spans;
    free(spans);
    return NULL;
}
