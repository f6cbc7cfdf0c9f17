/* Sample indices. The caller owns every array, contiguous and of the type that the core's function takes. */
#include "bindings.h"

#include "csrc/data/indices.h"

#define COUNT(buffer, type) ((int64_t)((size_t)(buffer).len / sizeof(type)))

static PyObject *release(Py_buffer *buffers, int count, bool fits, const char *name) {
    for (int i = 0; i < count; i++)
        PyBuffer_Release(&buffers[i]);
    return fits ? Py_NewRef(Py_None) : PyErr_Format(PyExc_ValueError, "%s: the arrays' sizes do not agree", name);
}

static PyObject *build_sample_index(PyObject *Py_UNUSED(module), PyObject *args) {
    enum { LENGTHS, ORDER, PLACE, OFFSET, ARRAYS };
    Py_buffer b[ARRAYS];
    int stride;
    if (!PyArg_ParseTuple(args, "y*y*iw*w*", &b[LENGTHS], &b[ORDER], &stride, &b[PLACE], &b[OFFSET]))
        return NULL;
    const int64_t count = COUNT(b[PLACE], int64_t);
    PyThreadState *thread = PyEval_SaveThread();
    const bool fits =
        stride > 0 && COUNT(b[OFFSET], int32_t) == count &&
        mg_build_sample_index(b[LENGTHS].buf, COUNT(b[LENGTHS], int32_t), b[ORDER].buf, COUNT(b[ORDER], int32_t),
                              stride, b[PLACE].buf, b[OFFSET].buf, count) == count;
    PyEval_RestoreThread(thread);
    return release(b, ARRAYS, fits, "build_sample_index");
}

static PyObject *build_blending_indices(PyObject *Py_UNUSED(module), PyObject *args) {
    enum { WEIGHTS, TAKEN, MEMBER, ITEM, ARRAYS };
    Py_buffer b[ARRAYS];
    if (!PyArg_ParseTuple(args, "y*w*w*w*", &b[WEIGHTS], &b[TAKEN], &b[MEMBER], &b[ITEM]))
        return NULL;
    const int64_t members = COUNT(b[WEIGHTS], double), count = COUNT(b[ITEM], int64_t);
    const bool fits = members > 0 && COUNT(b[TAKEN], int64_t) == members && COUNT(b[MEMBER], int32_t) == count;
    PyThreadState *thread = PyEval_SaveThread();
    const bool failed =
        fits && !mg_build_blending_indices(b[WEIGHTS].buf, b[TAKEN].buf, members, b[MEMBER].buf, b[ITEM].buf, count);
    PyEval_RestoreThread(thread);
    PyObject *result = release(b, ARRAYS, fits, "build_blending_indices");
    if (failed) {
        Py_DECREF(result);
        return PyErr_NoMemory();
    }
    return result;
}

static PyObject *shuffle(PyObject *Py_UNUSED(module), PyObject *args) {
    enum { WORDS, ITEMS, ARRAYS };
    Py_buffer b[ARRAYS];
    int width;
    if (!PyArg_ParseTuple(args, "y*w*i", &b[WORDS], &b[ITEMS], &width))
        return NULL;
    const bool fits = (width == 4 || width == 8) && b[ITEMS].len / width - 1 <= UINT32_MAX;
    int64_t last = 0;
    PyThreadState *thread = PyEval_SaveThread();
    if (fits)
        last = mg_shuffle(b[WORDS].buf, COUNT(b[WORDS], uint32_t), b[ITEMS].buf, width, b[ITEMS].len / width - 1);
    PyEval_RestoreThread(thread);
    PyObject *result = release(b, ARRAYS, fits, "shuffle");
    if (result)
        Py_SETREF(result, PyLong_FromLongLong(last + 1));
    return result;
}

static PyObject *randperm(PyObject *Py_UNUSED(module), PyObject *args) {
    enum { WORDS, ITEMS, ARRAYS };
    Py_buffer b[ARRAYS];
    if (!PyArg_ParseTuple(args, "y*w*", &b[WORDS], &b[ITEMS]))
        return NULL;
    const int64_t count = COUNT(b[ITEMS], int64_t);
    const bool fits = COUNT(b[WORDS], uint32_t) == count;
    PyThreadState *thread = PyEval_SaveThread();
    if (fits)
        mg_randperm(b[WORDS].buf, b[ITEMS].buf, count);
    PyEval_RestoreThread(thread);
    return release(b, ARRAYS, fits, "randperm");
}

PyMethodDef mg_index_functions[] = {
    {"build_sample_index", build_sample_index, METH_VARARGS,
     "build_sample_index(lengths, order, stride, place, offset): where samples start."},
    {"build_blending_indices", build_blending_indices, METH_VARARGS,
     "build_blending_indices(weights, taken, member, item): interleaves datasets."},
    {"shuffle", shuffle, METH_VARARGS,
     "shuffle(words, items, width): how many of the first items are left to shuffle."},
    {"randperm", randperm, METH_VARARGS, "randperm(words, items): the cyclic sampler's shuffle."},
    {0},
};
