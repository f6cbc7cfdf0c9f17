/* The kernel profiler. While it runs, the device's kernel table is replaced by wrappers that record a device event
 * before and after each call. Nothing blocks until the profile stops, and there is no overhead when none is running. */
#pragma once
#include "device.h"

typedef struct {
    mg_kernel_cost cost;
    double start, end; /* in seconds from the start of the profile */
} mg_profile_event;

int mg_start_profile(mg_device *device);
/* Waits for the device. Returns an array for the caller to free: the profile as a whole, then each call in order. */
mg_profile_event *mg_stop_profile(int64_t *count);
