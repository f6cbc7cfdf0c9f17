/* Marks for profiles. A kernel is done when it returns, so a mark is the time now. */
#include <stdlib.h>
#include <time.h>

#include "cpu.h"

static struct timespec *marks;
static int64_t capacity;

int cpu_record_event(int64_t number) {
    if (number >= capacity) {
        struct timespec *grown = realloc(marks, (size_t)(2 * number + 1) * sizeof *marks);
        if (!grown)
            return core->fail(MG_EMEMORY, "out of host memory");
        marks = grown;
        capacity = 2 * number + 1;
    }
    clock_gettime(CLOCK_MONOTONIC, marks + number);
    return 0;
}

int cpu_event_time(int64_t number, double *seconds) {
    *seconds = (double)(marks[number].tv_sec - marks->tv_sec) + 1e-9 * (double)(marks[number].tv_nsec - marks->tv_nsec);
    return 0;
}
