/* One pending error a thread. A function that fails sets it and returns NULL or -1. */
#pragma once
#include "kernels/kernels.h"

/* Sets the error and returns -1. */
__attribute__((format(printf, 2, 3))) int mg_refuse(mg_error_kind kind, const char *format, ...);
/* The same, for functions that return a pointer. */
#define mg_fail(...) (mg_refuse(__VA_ARGS__), NULL)

mg_error_kind mg_last_error_kind(void);
const char *mg_last_error(void);

/* Zeroed host memory, or NULL with the error set. */
void *mg_calloc(size_t count, size_t size);
