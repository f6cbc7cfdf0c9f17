/* Each thread has one pending error. A function that fails sets it, and returns NULL or -1. */
#pragma once
#include "kernels/kernels.h"

/* Sets the error and returns -1. Backends call this function. The core uses the macros, which evaluate to -1 and to
 * NULL in a way that the static analyzer can see. */
__attribute__((format(printf, 2, 3))) int mg_set_error(mg_error_kind kind, const char *format, ...);
#define mg_refuse(...) (mg_set_error(__VA_ARGS__), -1)
#define mg_fail(...) (mg_set_error(__VA_ARGS__), NULL)

mg_error_kind mg_last_error_kind(void);
const char *mg_last_error(void);

/* Zeroed host memory, or NULL with the error set. */
void *mg_calloc(size_t count, size_t size);
