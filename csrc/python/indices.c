/* The bindings of csrc/data/indices.h. The caller owns every array, contiguous and of the type that the core's function
 * takes. */
#include "bindings.h"

#include "csrc/data/indices.h"

#define COUNT(buffer, type) ((int64_t)((size_t)(buffer).len / sizeof(type)))

static PyObject *release(Py_buffer *buffers, int count, bool fits, const char *name) {
    for (int i = 0; i < count; i++)
        PyBuffer_Release(&buffers[i]);
    return fits ? Py_NewRef(Py_None) : PyErr_Format(PyExc_ValueError, "%s: the arrays' sizes do not agree", name);
}

static PyObject *build_sample_index(PyObject *Py_UNUSED(module), PyObject *args) {
    enum { LENGTHS, DOCUMENT_INDEX, STARTS, OFFSETS, ARRAYS };
    Py_buffer b[ARRAYS];
    int seq_length;
    if (!PyArg_ParseTuple(args, "y*y*iw*w*", &b[LENGTHS], &b[DOCUMENT_INDEX], &seq_length, &b[STARTS], &b[OFFSETS]))
        return NULL;
    const int64_t count = COUNT(b[STARTS], int64_t);
    PyThreadState *thread = PyEval_SaveThread();
    const bool fits = seq_length > 0 && COUNT(b[OFFSETS], int32_t) == count &&
                      mg_build_sample_index(b[LENGTHS].buf, COUNT(b[LENGTHS], int32_t), b[DOCUMENT_INDEX].buf,
                                            COUNT(b[DOCUMENT_INDEX], int32_t), seq_length, b[STARTS].buf,
                                            b[OFFSETS].buf, count) == count;
    PyEval_RestoreThread(thread);
    return release(b, ARRAYS, fits, "build_sample_index");
}

static PyObject *build_blending_indices(PyObject *Py_UNUSED(module), PyObject *args) {
    enum { WEIGHTS, COUNTS, DATASET_INDEX, SAMPLE_INDEX, ARRAYS };
    Py_buffer b[ARRAYS];
    if (!PyArg_ParseTuple(args, "y*w*w*w*", &b[WEIGHTS], &b[COUNTS], &b[DATASET_INDEX], &b[SAMPLE_INDEX]))
        return NULL;
    const int64_t datasets = COUNT(b[WEIGHTS], double), count = COUNT(b[SAMPLE_INDEX], int64_t);
    const bool fits =
        datasets > 0 && COUNT(b[COUNTS], int64_t) == datasets && COUNT(b[DATASET_INDEX], int32_t) == count;
    PyThreadState *thread = PyEval_SaveThread();
    const bool failed = fits && !mg_build_blending_indices(b[WEIGHTS].buf, b[COUNTS].buf, datasets,
                                                           b[DATASET_INDEX].buf, b[SAMPLE_INDEX].buf, count);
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
     "build_sample_index(lengths, document_index, seq_length, starts, offsets): finds where each sample starts."},
    {"build_blending_indices", build_blending_indices, METH_VARARGS,
     "build_blending_indices(weights, counts, dataset_index, dataset_sample_index): interleaves datasets."},
    {"shuffle", shuffle, METH_VARARGS,
     "shuffle(words, items, width): returns how many of the first items are left to shuffle."},
    {"randperm", randperm, METH_VARARGS, "randperm(words, items): the cyclic sampler's permutation."},
    {0},
};
