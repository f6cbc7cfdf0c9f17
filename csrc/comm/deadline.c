#include "deadline.h"

#include <errno.h>
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "csrc/core/error.h"

static char last_words[512];

static void give_up(__attribute__((unused)) union sigval value) {
    dprintf(STDERR_FILENO, "%s\n", last_words);
    _exit(1);
}

int mg_set_deadline(double seconds, const char *message) {
    static timer_t timer;
    static bool has_timer;
    struct sigevent event = {.sigev_notify = SIGEV_THREAD, .sigev_notify_function = give_up};
    has_timer = has_timer || timer_create(CLOCK_MONOTONIC, &event, &timer) == 0;
    if (seconds > 0)
        snprintf(last_words, sizeof last_words, "%s", message);
    seconds = fmin(seconds, 1e9);
    const struct itimerspec when = {.it_value = {(time_t)seconds, (long)(fmod(seconds, 1) * 1e9)}};
    if (!has_timer || timer_settime(timer, 0, &when, NULL) < 0)
        return mg_refuse(MG_ESTATE, "cannot set a deadline of %g s: %s", seconds, strerror(errno));
    return 0;
}
