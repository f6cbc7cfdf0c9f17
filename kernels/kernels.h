/* The interface between the core and a backend. A backend is a shared library that exports mg_open_backend, which
 * returns a table of its memory functions and of the kernels in kernel_list.h. */
#pragma once
#include "kernel_list.h"

#ifdef __cplusplus
#define MG_EXTERN_C extern "C"
#else
#define MG_EXTERN_C
#endif

typedef enum { MG_EVALUE, MG_ETYPE, MG_EINDEX, MG_EMEMORY, MG_EDEVICE, MG_ESTATE } mg_error_kind;

/* The core's functions that a backend may call. */
typedef struct mg_core_api {
    __attribute__((format(printf, 2, 3))) int (*fail)(mg_error_kind kind, const char *format, ...); /* returns -1 */
    /* Device memory from the caching allocator, valid until the running op ends. NULL with the error set. */
    void *(*workspace)(const struct mg_core_api *core, size_t bytes);
} mg_core_api;

#define MG_KERNEL_POINTER(name, args) int (*name)(const args *); // NOLINT(bugprone-macro-parentheses)

typedef struct {
    const char *description; /* one line for logs: the device, and the libraries in use */
    bool uncached;           /* each tensor gets its own allocation, so that a sanitizer sees overruns */
    bool has_fusions;        /* the backend has everything that kernel_list.h marks "GPU fusion" */
    size_t memory_bytes;     /* a GPU's total memory; 0 on the CPU */

    /* Memory is aligned to MG_ALIGNMENT. `allocate` returns NULL, and sets no error, when there is none left. */
    void *(*allocate)(size_t bytes);
    void (*release)(void *data, size_t bytes);
    int (*upload)(void *to, const void *host, size_t bytes);     /* asynchronous, but `host` may be reused at once */
    int (*download)(void *host, const void *from, size_t bytes); /* blocks */
    int (*synchronize)(void);
    /* For the profiler. `record_event` records, without blocking, when the work launched so far ends; a number may be
     * used again. After `synchronize`, `event_time` gives the seconds from event 0 to that event. */
    int (*record_event)(int64_t number);
    int (*event_time)(int64_t number, double *seconds);
    /* GPUs only: the CUDA device number, and a wait for all its streams, including other libraries'. */
    int ordinal;
    int (*synchronize_all)(void);
    /* GPUs only: CUDA graphs. Between `begin_capture` and `end_capture`, kernels go into a graph and do not run, and
     * copies to and from the host and waits are refused. If `graph` is NULL, `end_capture` discards the graph. */
    int (*begin_capture)(void);
    int (*end_capture)(void **graph);
    int (*launch_graph)(void *graph);
    void (*destroy_graph)(void *graph);
    /* Optional. If layers of this shape cannot use the device's fastest kernels, returns a sentence with the cause and
     * the shapes that can, valid until the next call. Otherwise returns NULL. */
    const char *(*why_slow_attention)(mg_dtype dtype, int qk_size, int v_size);
    const char *(*why_slow_scan)(mg_dtype dtype, int head_size, int state_size);
    /* Optional. If the device cannot run FP8 GEMMs with this scaling, returns such a sentence. Otherwise NULL. */
    const char *(*why_no_fp8)(mg_fp8_scaling scaling);
    const struct mg_comm_backend *comm_backend; /* collectives.h; NULL on the CPU */

    MG_KERNELS(MG_KERNEL_POINTER)
} mg_kernels;

/* Declares a backend's kernel. It is hidden, so a library that does not define it fails to link instead of to load. */
#define MG_DECLARE_KERNEL(function, args) MG_EXTERN_C __attribute__((visibility("hidden"))) int function(const args *a);

/* Opens device number `index`. Returns NULL with the error set if it cannot. `core` outlives the backend. */
MG_EXTERN_C __attribute__((visibility("default"))) const mg_kernels *mg_open_backend(const mg_core_api *core,
                                                                                     int index);
