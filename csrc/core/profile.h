/* Timing kernels. A profile lends one device a table that notes each call between two marks of the device's own clock,
 * so nothing waits until the end, and nothing is spent while there is no profile. */
#pragma once
#include "device.h"
#include "work.h"

typedef struct {
    mg_kernel_cost work;
    double start, end; /* in seconds from the start of the profile */
} mg_profile_event;

int mg_start_profile(mg_device *device);
/* Waits for the device. Returns the spans for the caller to free: the whole profile's, then each call's in order. */
mg_profile_event *mg_stop_profile(int64_t *count);
