// The CUDA back end's table.
#include <stdlib.h>

#include "backend.cuh"

const mg_host *host;

const mg_kernels *mg_open_backend(const mg_host *lender, int index) {
    static char description[512];
    static mg_kernels table;
    host = lender;
    if (open_runtime(index, description, sizeof description) < 0)
        return nullptr;
    const char *uncached = getenv("MEGAC_CUDA_UNCACHED");
    table.description = description;
    table.uncached = uncached && !strcmp(uncached, "1");
    table.allocate = cuda_allocate;
    table.release = cuda_release;
    table.upload = cuda_upload;
    table.download = cuda_download;
    table.synchronize = cuda_synchronize;

    return &table;
}
