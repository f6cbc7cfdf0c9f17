/* Starts and stops the kernel profiler on the default device. */
#include "csrc/core/profile.h"

#include "bindings.h"

static PyObject *start_profile(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arg)) {
    return MG_NONE_RESULT(mg_start_profile(mg_default_device));
}

static PyObject *stop_profile(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arg)) {
    int64_t count;
    mg_profile_event *events = mg_stop_profile(&count);
    PyObject *list = events ? PyList_New(count) : mg_py_raise();
    for (int64_t i = 0; events && list && i < count; i++) {
        const mg_kernel_cost *cost = &events[i].cost;
        PyObject *event = Py_BuildValue("sdddd(lll)", cost->name, events[i].start, events[i].end, cost->flops,
                                        cost->bytes, cost->shape[0], cost->shape[1], cost->shape[2]);
        if (event)
            PyList_SET_ITEM(list, i, event);
        else
            Py_CLEAR(list);
    }
    free(events);
    return list;
}

PyMethodDef mg_profile_functions[] = {
    {"start_profile", start_profile, METH_NOARGS, "Time each kernel of the default device from now on."},
    {"stop_profile", stop_profile, METH_NOARGS,
     "(name, start, end, FLOPs, bytes, shape) of the whole profile, and then of each call."},
    {0},
};
