#include "error.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

static _Thread_local mg_error_kind last_kind;
static _Thread_local char last_message[768];

int mg_set_error(mg_error_kind kind, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(last_message, sizeof last_message, format, arguments);
    va_end(arguments);
    last_kind = kind;
    return -1;
}

mg_error_kind mg_last_error_kind(void) { return last_kind; }
const char *mg_last_error(void) { return last_message; }

void *mg_calloc(size_t count, size_t size) {
    void *memory = calloc(count ? count : 1, size);
    return memory ? memory : mg_fail(MG_EMEMORY, "out of host memory: %zu items of %zu bytes", count, size);
}
