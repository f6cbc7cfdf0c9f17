/* The process's settings: devices, their memory, the grad mode and the RNG state. */
#include "bindings.h"

static PyObject *open_device(PyObject *Py_UNUSED(module), PyObject *args) {
    int is_gpu, index;
    PyObject *library;
    if (!PyArg_ParseTuple(args, "pO&i", &is_gpu, PyUnicode_FSConverter, &library, &index))
        return NULL;
    PyObject *result = MG_NONE_RESULT(mg_open_device(is_gpu ? &mg_cuda : &mg_cpu, PyBytes_AS_STRING(library), index));
    Py_DECREF(library);
    return result;
}

static PyObject *set_device_opener(PyObject *Py_UNUSED(module), PyObject *opener) {
    Py_XSETREF(mg_py->device_opener, Py_NewRef(opener));
    Py_RETURN_NONE;
}

static PyObject *vector_level(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arg)) {
    return PyUnicode_FromString(mg_vector_level());
}

static PyObject *get_device(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arg)) {
    return PyUnicode_FromString(mg_default_device->name);
}

static PyObject *set_device(PyObject *Py_UNUSED(module), PyObject *name) {
    mg_device *device = mg_default_device;
    if (!mg_py_device(name, &device))
        return NULL;
    mg_default_device = device;
    Py_RETURN_NONE;
}

/* The device that the one optional argument names, else the default one. */
static mg_device *device_in(PyObject *args) {
    mg_device *device = mg_default_device;
    return PyArg_ParseTuple(args, "|O&", mg_py_device, &device) ? device : NULL;
}

static PyObject *describe_device(PyObject *Py_UNUSED(module), PyObject *args) {
    const mg_device *device = device_in(args);
    return device ? PyUnicode_FromString(device->kernels->description) : NULL;
}

static PyObject *synchronize(PyObject *Py_UNUSED(module), PyObject *args) {
    mg_device *device = device_in(args);
    return MG_NONE_RESULT(device ? mg_py_wait(device) : -1);
}

static PyObject *memory_stats(PyObject *Py_UNUSED(module), PyObject *args) {
    const mg_device *device = device_in(args);
    if (!device)
        return NULL;
    const mg_allocator *a = &device->allocator;
    return Py_BuildValue("{sksksksksksk}", "allocated", a->live, "max_allocated", a->peak, "reserved", a->reserved,
                         "max_reserved", a->peak_reserved, "allocations", a->blocks, "driver_calls", a->driver_calls);
}

static PyObject *reset_peak_memory(PyObject *Py_UNUSED(module), PyObject *args) {
    mg_device *device = device_in(args);
    if (!device)
        return NULL;
    device->allocator.peak = device->allocator.live;
    device->allocator.peak_reserved = device->allocator.reserved;
    Py_RETURN_NONE;
}

static PyObject *empty_cache(PyObject *Py_UNUSED(module), PyObject *args) {
    mg_device *device = device_in(args);
    if (!device)
        return NULL;
    mg_empty_cache(&device->allocator);
    Py_RETURN_NONE;
}

static PyObject *set_memory_limit(PyObject *Py_UNUSED(module), PyObject *args) {
    mg_device *device = mg_default_device;
    Py_ssize_t bytes;
    if (!PyArg_ParseTuple(args, "n|O&", &bytes, mg_py_device, &device))
        return NULL;
    device->allocator.limit = (size_t)mg_max(bytes, 0);
    Py_RETURN_NONE;
}

static PyObject *can_allocate(PyObject *Py_UNUSED(module), PyObject *arg) {
    const size_t bytes = PyLong_AsSize_t(arg);
    if (PyErr_Occurred())
        return NULL;
    mg_allocator *allocator = &mg_default_device->allocator;
    mg_empty_cache(allocator);
    if (bytes > INT64_MAX / 2 || (allocator->limit && allocator->reserved + bytes > allocator->limit))
        Py_RETURN_FALSE;
    const size_t pages = (size_t)mg_round_up(mg_max((int64_t)bytes, 1), 1 << 16);
    void *data = allocator->kernels->allocate(pages);
    if (data)
        allocator->kernels->release(data, pages);
    return PyBool_FromLong(data != NULL);
}

static PyObject *set_activation_cache_enabled(PyObject *Py_UNUSED(module), PyObject *arg) {
    mg_activation_cache_enabled = arg == Py_True;
    Py_RETURN_NONE;
}

static PyObject *is_grad_enabled(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arg)) {
    return PyBool_FromLong(mg_grad_enabled());
}

static PyObject *set_grad_enabled(PyObject *Py_UNUSED(module), PyObject *enabled) {
    const int truth = PyObject_IsTrue(enabled);
    return truth < 0 ? NULL : PyBool_FromLong(mg_set_grad_enabled(truth));
}

static PyObject *get_random_state(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arg)) {
    return Py_BuildValue("kkkk", mg_random.seed, mg_random.step, mg_random.sample, mg_random.draws);
}

static PyObject *set_random_state(PyObject *Py_UNUSED(module), PyObject *args) {
    mg_random_state state = {0};
    if (!PyArg_ParseTuple(args, "k|kkk", &state.seed, &state.step, &state.sample, &state.draws))
        return NULL;
    mg_random = state;
    Py_RETURN_NONE;
}

PyMethodDef mg_runtime_functions[] = {
    {"open_device", open_device, METH_VARARGS, "Load the CPU's or the GPU's backend from a library."},
    {"set_device_opener", set_device_opener, METH_O,
     "Name the function that opens a device when it is first asked for."},
    {"vector_level", vector_level, METH_NOARGS, "The best CPU backend that this processor can run."},
    {"get_device", get_device, METH_NOARGS, "Where new floating-point tensors go."},
    {"set_device", set_device, METH_O, "Choose where new floating-point tensors go."},
    {"describe_device", describe_device, METH_VARARGS, "One line on a device and the libraries that serve it."},
    {"synchronize", synchronize, METH_VARARGS, "Wait until a device has finished its work."},
    {"memory_stats", memory_stats, METH_VARARGS, "The allocator's bytes and counts."},
    {"reset_peak_memory", reset_peak_memory, METH_VARARGS, "Start the allocator's peaks again from now."},
    {"empty_cache", empty_cache, METH_VARARGS, "Give unused memory back to the system or the driver."},
    {"set_memory_limit", set_memory_limit, METH_VARARGS, "Cap the bytes that the allocator reserves; 0 lifts the cap."},
    {"can_allocate", can_allocate, METH_O,
     "Whether the default device has that many more bytes. Touches none of them."},
    {"set_activation_cache_enabled", set_activation_cache_enabled, METH_O,
     "Set whether a GPU may cache activations that it could recompute."},
    {"is_grad_enabled", is_grad_enabled, METH_NOARGS, "Whether this thread records ops for backward."},
    {"set_grad_enabled", set_grad_enabled, METH_O, "Set whether this thread records; returns the previous mode."},
    {"get_random_state", get_random_state, METH_NOARGS, "(seed, step, sample, draws)."},
    {"set_random_state", set_random_state, METH_VARARGS, "Set seed, step, sample and draws; those left out become 0."},
    {0},
};
