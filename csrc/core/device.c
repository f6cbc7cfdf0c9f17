#include "device.h"

#include <dlfcn.h>

#include "tensor.h"

static void *workspace(const mg_core_api *core, size_t bytes) {
    return mg_data(mg_empty((mg_device *)core, MG_BOOL, MG_SHAPE((int64_t)bytes)));
}

mg_device mg_cpu = {.core = {mg_set_error, workspace}, .name = "cpu"};
mg_device mg_cuda = {.core = {mg_set_error, workspace}, .name = "cuda"};
mg_device *mg_default_device = &mg_cpu;

int mg_open_device(mg_device *device, const char *library, int index) {
    if (device->kernels)
        return 0;
    void *handle = dlopen(library, RTLD_NOW | RTLD_LOCAL); /* never closed: tensors may outlive the interpreter */
    void *entry = handle ? dlsym(handle, "mg_open_backend") : NULL;
    if (!entry)
        return mg_refuse(MG_EDEVICE, "cannot load the %s backend: %s", device->name, dlerror());
    device->kernels = ((const mg_kernels *(*)(const mg_core_api *, int))entry)(&device->core, index);
    device->allocator = (mg_allocator){.kernels = device->kernels, .device_name = device->name};
    return device->kernels ? 0 : -1;
}

const char *mg_vector_level(void) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl"))
        return "avx512";
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return "avx2";
#endif
    return "baseline";
}
