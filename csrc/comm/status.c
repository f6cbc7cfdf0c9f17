#include "status.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "csrc/core/error.h"

static bool private_flags[MG_COMM_FLAG_COUNT];
volatile bool *mg_comm_flags = private_flags;

int mg_share_comm_flags(const char *path) {
    const int file = open(path, O_RDWR | O_CLOEXEC);
    void *flags = file < 0 ? MAP_FAILED : mmap(NULL, sizeof private_flags, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    const int error = errno;
    if (file >= 0)
        close(file);
    if (flags == MAP_FAILED)
        return mg_refuse(MG_EDEVICE, "cannot map the launcher's status file %s: %s", path, strerror(error));
    mg_comm_flags = flags;
    return 0;
}

static char deadline_message[512];

static void on_deadline(__attribute__((unused)) union sigval value) {
    dprintf(STDERR_FILENO, "%s\n", deadline_message);
    mg_comm_flags[MG_TIMED_OUT] = true;
    _exit(1);
}

int mg_set_deadline(double seconds, const char *message) {
    static timer_t timer;
    static bool has_timer;
    struct sigevent event = {.sigev_notify = SIGEV_THREAD, .sigev_notify_function = on_deadline};
    has_timer = has_timer || timer_create(CLOCK_MONOTONIC, &event, &timer) == 0;
    if (seconds > 0)
        snprintf(deadline_message, sizeof deadline_message, "%s", message);
    seconds = fmin(seconds, 1e9);
    const struct itimerspec when = {.it_value = {(time_t)seconds, (long)(fmod(seconds, 1) * 1e9)}};
    if (!has_timer || timer_settime(timer, 0, &when, NULL) < 0)
        return mg_refuse(MG_ESTATE, "cannot set a deadline of %g s: %s", seconds, strerror(errno));
    return 0;
}
