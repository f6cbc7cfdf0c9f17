/* The CUDAGraph type. All threads share one stream, so while one captures, the others wait before their next op. */
#include "csrc/core/graph.h"

#include <pthread.h>

#include "bindings.h"

typedef struct {
    PyObject ob_base;
    mg_graph *graph;
} graph_object;
#define GRAPH (((graph_object *)self)->graph)

/* Held for a whole capture, and for each wait for the stream, which CUDA forbids during one. */
static pthread_mutex_t stream_lock = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local bool is_capturing_thread;

static void lock_stream(void) {
    PyThreadState *thread = PyEval_SaveThread();
    pthread_mutex_lock(&stream_lock);
    PyEval_RestoreThread(thread);
}

static void wait_for_capture(void) {
    while (mg_before_scope && !is_capturing_thread) {
        lock_stream();
        pthread_mutex_unlock(&stream_lock);
    }
}

int mg_py_wait(mg_device *device) {
    if (device == &mg_cpu)
        return 0;
    if (is_capturing_thread)
        return device->kernels->synchronize(); /* which refuses */
    PyThreadState *thread = PyEval_SaveThread();
    pthread_mutex_lock(&stream_lock);
    const int status = device->kernels->synchronize();
    pthread_mutex_unlock(&stream_lock);
    PyEval_RestoreThread(thread);
    wait_for_capture();
    return status;
}

/* Returns the function's result, held by the caller's scope, which holds none of its other tensors. */
static mg_tensor *call(PyObject *function) {
    PyObject *result = PyObject_CallNoArgs(function);
    const mg_scope scope = mg_open_scope();
    mg_tensor *output = result ? mg_retain(mg_py_tensor(result)) : NULL;
    mg_close_scope(scope);
    Py_XDECREF(result);
    return mg_scoped(output);
}

static int init_graph(PyObject *self, PyObject *args, PyObject *kwargs) {
    PyObject *function, *input_object;
    mg_tensor *input;
    if (!MG_PARSE("OO", MG_NAMES("function", "input"), &function, &input_object) ||
        !(input = mg_py_tensor(input_object)))
        return -1;
    if (is_capturing_thread)
        return mg_refuse(MG_ESTATE, "a CUDA graph is being captured already");
    lock_stream();
    is_capturing_thread = true;
    mg_before_scope = wait_for_capture;
    const int status = (GRAPH = mg_begin_capture(input)) ? mg_end_capture(GRAPH, call(function)) : -1;
    mg_before_scope = NULL;
    is_capturing_thread = false;
    pthread_mutex_unlock(&stream_lock);
    return status;
}

static PyObject *new_graph(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    return mg_py_new(type, init_graph, args, kwargs);
}

static void dealloc(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    mg_destroy_graph(GRAPH);
    type->tp_free(self);
    Py_DECREF(type);
}

static PyObject *replay(PyObject *self, PyObject *values) {
    return MG_TENSOR_RESULT(mg_launch_graph(GRAPH, mg_py_as_tensor(values)));
}

static PyObject *is_stale(PyObject *self, void *Py_UNUSED(closure)) { return PyBool_FromLong(mg_is_stale(GRAPH)); }
static PyObject *is_available(PyObject *Py_UNUSED(type), PyObject *Py_UNUSED(arg)) {
    return PyBool_FromLong(mg_can_capture(mg_default_device));
}

PyType_Spec mg_graph_spec = {
    "megac._C.CUDAGraph",
    sizeof(graph_object),
    0,
    MG_TYPE_FLAGS,
    (PyType_Slot[]){
        {Py_tp_doc, "CUDAGraph(function, input): captures the kernels of function(), which returns a Tensor, without "
                    "running them. `input` is the int32 tensor that holds all that changes between replays."},
        {Py_tp_new, new_graph},
        {Py_tp_dealloc, dealloc},
        {Py_tp_getset,
         (PyGetSetDef[]){
             {"is_stale", is_stale, NULL, "Whether a tensor that the graph may use has been freed or has moved."},
             {0},
         }},
        {Py_tp_methods,
         (PyMethodDef[]){
             {"replay", replay, METH_O,
              "replay(values): uploads int32 values to the start of the input, launches the graph, and returns the "
              "function's result. Read it before the next replay of any graph."},
             {"is_available", is_available, METH_NOARGS | METH_STATIC,
              "Whether the default device can capture. It cannot during a profile."},
             {0},
         }},
        {0},
    },
};
