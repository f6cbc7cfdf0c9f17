#include "profile.h"

#include <stdlib.h>

/* events[i] lasts from the device's event 2i to its event 2i + 1. */
static struct {
    mg_device *device;
    const mg_kernels *original;
    mg_kernels wrappers;
    mg_profile_event *events;
    int64_t count, capacity;
} profile;

static int begin_event(mg_kernel_cost cost) {
    if (profile.count == profile.capacity) {
        const int64_t capacity = 2 * profile.capacity + 256;
        mg_profile_event *grown = realloc(profile.events, (size_t)capacity * sizeof(mg_profile_event));
        if (!grown)
            return mg_refuse(MG_EMEMORY, "out of host memory");
        profile.events = grown;
        profile.capacity = capacity;
    }
    profile.events[profile.count] = (mg_profile_event){cost};
    return profile.original->record_event(2 * profile.count);
}

/* A call that fails leaves no event. */
static int end_event(int status) {
    if (status < 0 || profile.original->record_event(2 * profile.count + 1) < 0)
        return -1;
    profile.count++;
    return 0;
}

/* The parentheses make a missing cost function an error, where C would otherwise declare it implicitly. */
#define DEFINE_WRAPPER(name, args)                                                                 \
    static int timed_##name(const args *a) {                                                       \
        return begin_event((mg_##name##_cost)(a)) < 0 ? -1 : end_event(profile.original->name(a)); \
    }
MG_KERNELS(DEFINE_WRAPPER)

#define INSTALL_WRAPPER(name, args) profile.wrappers.name = timed_##name;

int mg_start_profile(mg_device *device) {
    if (profile.device)
        return mg_refuse(MG_ESTATE, "a profile is running already");
    if (!device->kernels->record_event)
        return mg_refuse(MG_EDEVICE, "the %s backend has no clock to profile with", device->kernels->description);
    profile.original = device->kernels;
    profile.count = 0;
    if (end_event(begin_event((mg_kernel_cost){"profile"})) < 0)
        return -1;
    profile.wrappers = *profile.original;
    MG_KERNELS(INSTALL_WRAPPER)
    profile.device = device;
    device->kernels = &profile.wrappers;
    return 0;
}

mg_profile_event *mg_stop_profile(int64_t *count) {
    if (!profile.device)
        return mg_fail(MG_ESTATE, "no profile is running");
    const mg_kernels *kernels = profile.device->kernels = profile.original;
    mg_profile_event *events = profile.events;
    *count = profile.count;
    profile.device = NULL;
    profile.events = NULL;
    profile.capacity = 0;
    int status = kernels->record_event(1) < 0 ? -1 : kernels->synchronize();
    for (int64_t i = 0; status == 0 && i < *count; i++)
        status = kernels->event_time(2 * i, &events[i].start) < 0 ? -1 : kernels->event_time(2 * i + 1, &events[i].end);
    if (status == 0)
        return events;
    free(events);
    return NULL;
}
