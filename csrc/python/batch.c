/* The C base of megac.Batch, and finding where the documents in rows of tokens start. */
#include "bindings.h"

#include "csrc/core/graph.h"
#include "csrc/core/split_batch.h"

typedef struct {
    PyObject ob_base;
    mg_batch batch;
} batch_object;
#define BATCH (&((batch_object *)self)->batch)

const mg_batch *mg_py_batch(PyObject *self) {
    if (!PyObject_TypeCheck(self, mg_py->types[MG_BATCH_TYPE]))
        return mg_fail(MG_ETYPE, "expected a megac.Batch, got %s", Py_TYPE(self)->tp_name);
    return BATCH;
}

mg_tensor *mg_py_host_integers(const char *what, PyObject *object, mg_dtype dtype) {
    mg_tensor *t = mg_py_as_tensor(object);
    if (t && mg_is_float(t->dtype))
        return mg_fail(MG_ETYPE, "%s are %s, expected integers", what, mg_dtype_name(t->dtype));
    return mg_as_dtype(mg_to_device(t, &mg_cpu), dtype);
}

/* Converts one of the batch's input arrays. A single row is broadcast to every sample. */
static int input_array(const char *what, PyObject *object, mg_dtype dtype, mg_batch_inputs *inputs, const void **data) {
    if (object == Py_None)
        return 0;
    mg_tensor *t = mg_py_host_integers(what, object, dtype);
    if (!t)
        return -1;
    const bool has_axes = dtype == MG_I64 && t->shape.ndim == 3 && t->shape.dim[1] == 2;
    const mg_shape shape =
        has_axes ? MG_SHAPE(inputs->samples, 2, inputs->columns) : MG_SHAPE(inputs->samples, inputs->columns);
    if (t->shape.ndim != shape.ndim || mg_cols(t) != inputs->columns ||
        (t->shape.dim[0] != inputs->samples && t->shape.dim[0] != 1))
        return mg_refuse(MG_EVALUE, "%s have shape %s, expected %s", what, mg_shape_str(t->shape).text,
                         mg_shape_str(shape).text);
    inputs->axes += has_axes;
    return (*data = mg_data(mg_expand(t, shape))) ? 0 : -1;
}

static int init_batch(PyObject *self, PyObject *args, PyObject *kwargs) {
    mg_batch_inputs inputs = {.axes = 1, .window = -1};
    PyObject *positions = Py_None, *lo = Py_None, *hi = Py_None, *keep = Py_None;
    const void *arrays[4] = {0};
    if (!MG_PARSE("ll|OOOOl", MG_NAMES("samples", "columns", "positions", "lo", "hi", "keep", "window"),
                  &inputs.samples, &inputs.columns, &positions, &lo, &hi, &keep, &inputs.window) ||
        input_array("the position ids", positions, MG_I64, &inputs, &arrays[0]) < 0 ||
        input_array("the mask's key ranges", lo, MG_I32, &inputs, &arrays[1]) < 0 ||
        input_array("the mask's key ranges", hi, MG_I32, &inputs, &arrays[2]) < 0 ||
        input_array("the padding flags", keep, MG_BOOL, &inputs, &arrays[3]) < 0)
        return -1;
    inputs.positions = arrays[0];
    inputs.lo = arrays[1];
    inputs.hi = arrays[2];
    inputs.keep = arrays[3];
    return mg_init_batch(BATCH, &inputs, mg_default_device);
}

static PyObject *new_batch(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    return mg_py_new(type, init_batch, args, kwargs);
}

static void dealloc(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    mg_clear_batch(BATCH);
    type->tp_free(self);
    Py_DECREF(type);
}

/* Reshapes the leading axes of x, which must be `from`, to `to`. */
static mg_tensor *reshape_leading(mg_tensor *x, mg_shape from, mg_shape to) {
    if (!x)
        return NULL;
    mg_shape leading = x->shape;
    leading.ndim = (int)mg_min(leading.ndim, from.ndim);
    if (!mg_same_shape(leading, from) || to.ndim + x->shape.ndim - from.ndim > MG_MAX_DIMS)
        return mg_fail(MG_EVALUE, "shape %s does not start with the batch's %s", mg_shape_str(x->shape).text,
                       mg_shape_str(from).text);
    for (int axis = from.ndim; axis < x->shape.ndim; axis++)
        to.dim[to.ndim++] = x->shape.dim[axis];
    return mg_reshape(x, to);
}

static mg_tensor *packed(const mg_batch *b, mg_tensor *x) {
    x = reshape_leading(x, MG_SHAPE(b->samples, b->columns), MG_SHAPE(b->samples * b->columns));
    return b->unpad_index ? mg_permute_rows(x, b->unpad_index, b->pad_index) : x;
}

static mg_tensor *unpacked(const mg_batch *b, mg_tensor *x) {
    x = reshape_leading(x, MG_SHAPE(b->tokens), MG_SHAPE(b->tokens));
    x = b->unpad_index ? mg_permute_rows(x, b->pad_index, b->unpad_index) : x;
    return reshape_leading(x, MG_SHAPE(b->samples * b->columns), MG_SHAPE(b->samples, b->columns));
}

static PyObject *pack(PyObject *self, PyObject *x) { return MG_TENSOR_RESULT(packed(BATCH, mg_py_as_tensor(x))); }
static PyObject *unpack(PyObject *self, PyObject *x) { return MG_TENSOR_RESULT(unpacked(BATCH, mg_py_tensor(x))); }

static PyObject *split_for_sequence_parallel(PyObject *self, PyObject *args) {
    const mg_group *group;
    if (!PyArg_ParseTuple(args, "O&", mg_py_group, &group))
        return NULL;
    const mg_scope scope = mg_open_scope();
    mg_hold(&BATCH->shard_coords,
            mg_apply_mapping(BATCH->coords, group, MG_MAPPING_SCATTER, MG_MAPPING_ALL_GATHER, -1));
    mg_close_scope(scope);
    return BATCH->shard_coords ? PyLong_FromLongLong(mg_numel(BATCH->shard_coords)) : mg_py_raise();
}

static int take_share(mg_batch *batch, const mg_batch *whole, const mg_group *group, PyObject *owners, int parts) {
    if (!group || parts < 1 || parts > MG_MAX_QUERY_PARTS)
        return mg_refuse(MG_EVALUE, "a batch is split among several ranks, in 1 to %d parts on each",
                         MG_MAX_QUERY_PARTS);
    const mg_tensor *ranks = whole ? mg_py_host_integers("the tokens' owners", owners, MG_I32) : NULL;
    if (!ranks || mg_expect("splitting a batch", "the owners", ranks, MG_SHAPE(whole->tokens), ranks) < 0)
        return -1;
    return mg_split_batch(batch, whole, mg_data(ranks), (mg_key_exchange){group, group->rank, group->size, parts});
}

static int init_share(PyObject *self, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
    PyObject *whole, *owners;
    const mg_group *group;
    int parts;
    if (!PyArg_ParseTuple(args, "OO&Oi", &whole, mg_py_group, &group, &owners, &parts))
        return -1;
    return take_share(BATCH, mg_py_batch(whole), group, owners, parts);
}

static PyObject *new_share(PyObject *type, PyObject *args) {
    return mg_py_new((PyTypeObject *)type, init_share, args, NULL);
}

static PyObject *fork_batch(PyObject *self, PyObject *args) {
    unsigned long number;
    PyObject *other = PyArg_ParseTuple(args, "k", &number) ? Py_TYPE(self)->tp_alloc(Py_TYPE(self), 0) : NULL;
    if (other)
        mg_fork_batch(&((batch_object *)other)->batch, BATCH, number);
    return other;
}

/* Shortens cache ranges [2, tokens] to their last `slots`. It runs where they are, so a CUDA graph can capture it. */
static mg_tensor *last_slots(mg_tensor *ranges, int64_t slots) {
    mg_tensor *lo = mg_narrow(ranges, 0, 0, 1), *hi = mg_narrow(ranges, 0, 1, 1);
    mg_tensor *least = MG_MAP(MG_SUB, MG_T(hi), {MG_IS_INT, NULL, (double)slots});
    mg_tensor *ends[] = {MG_MAP(MG_MAXIMUM, MG_T(lo), MG_T(least)), hi};
    return ends[0] ? mg_concatenate(ends, 2, 0) : NULL;
}

static int apply_window(mg_batch *batch, const mg_batch *source, int window) {
    if (window < 0 || window == INT32_MAX)
        return mg_refuse(MG_EVALUE, "the sliding window is %d, expected 0 to 2^31 - 2", window);
    if (mg_expect_whole_batch("a layer's window", source) < 0 || mg_window_batch(batch, source, window) < 0)
        return -1;
    if (!source->attends_to_cache)
        return 0;
    mg_hold(&batch->host_cache_ranges, last_slots(source->host_cache_ranges, window + 1));
    mg_hold(&batch->cache_ranges, last_slots(source->cache_ranges, window + 1));
    return batch->host_cache_ranges && batch->cache_ranges ? 0 : -1;
}

static PyObject *with_window(PyObject *self, PyObject *args) {
    int window;
    PyObject *other = PyArg_ParseTuple(args, "i", &window) ? Py_TYPE(self)->tp_alloc(Py_TYPE(self), 0) : NULL;
    PyObject *done = other ? MG_NONE_RESULT(apply_window(&((batch_object *)other)->batch, BATCH, window)) : NULL;
    if (!done)
        Py_CLEAR(other);
    Py_XDECREF(done);
    return other;
}

/* The ranges are not checked here: each attention layer checks them against the size of its cache. */
static int store_cache_ranges(mg_batch *batch, PyObject *ranges, bool attends_to_cache) {
    if (mg_expect_whole_batch("a KV cache", batch) < 0)
        return -1;
    mg_tensor *copy = mg_copy_as(mg_py_host_integers("the KV cache ranges", ranges, MG_I32), MG_I32);
    mg_hold(&batch->host_cache_ranges, copy);
    mg_hold(&batch->cache_ranges, mg_to_device(copy, mg_device_of(batch->ranges)));
    batch->attends_to_cache = attends_to_cache;
    return batch->cache_ranges ? 0 : -1;
}

static PyObject *set_kv_cache_ranges(PyObject *self, PyObject *args) {
    PyObject *ranges;
    int attends_to_cache;
    return PyArg_ParseTuple(args, "Op", &ranges, &attends_to_cache)
               ? MG_NONE_RESULT(store_cache_ranges(BATCH, ranges, attends_to_cache))
               : NULL;
}

static int store_graph_inputs(mg_batch *batch, mg_tensor *positions, mg_tensor *cache_ranges) {
    const char *op = "set_graph_inputs";
    if (!mg_is_graph_input(positions) || !mg_is_graph_input(cache_ranges) || !batch->cache_ranges)
        return mg_refuse(MG_ESTATE, "%s takes views of a capture's input, after set_kv_cache_ranges", op);
    if (mg_expect(op, "the positions", positions, batch->positions->shape, batch->positions) < 0 ||
        mg_expect(op, "the KV cache ranges", cache_ranges, batch->cache_ranges->shape, batch->cache_ranges) < 0)
        return -1;
    mg_hold(&batch->positions, positions);
    mg_hold(&batch->cache_ranges, cache_ranges);
    return 0;
}

static PyObject *set_graph_inputs(PyObject *self, PyObject *args) {
    PyObject *positions, *cache_ranges;
    return PyArg_ParseTuple(args, "OO", &positions, &cache_ranges)
               ? MG_NONE_RESULT(store_graph_inputs(BATCH, mg_py_tensor(positions), mg_py_tensor(cache_ranges)))
               : NULL;
}

/* Python gets a copy, because the kernels use the batch's own arrays without checking them. */
static mg_tensor *copy_of_whole(const char *what, const mg_batch *batch, mg_tensor *array) {
    return mg_expect_whole_batch(what, batch) < 0 ? NULL : mg_copy_as(array, MG_I64);
}
#define ARRAY(name, what)                                                 \
    static PyObject *name(PyObject *self, void *Py_UNUSED(closure)) {     \
        return MG_TENSOR_RESULT(copy_of_whole(what, BATCH, BATCH->name)); \
    }
ARRAY(host_start, "batch.starts")
ARRAY(host_ranges, "batch.ranges")

/* During a capture the host has only an upper bound of the positions, so Python gets those on the device. */
static PyObject *get_positions(PyObject *self, void *Py_UNUSED(closure)) {
    return MG_TENSOR_RESULT(mg_is_graph_input(BATCH->positions) ? mg_detach(BATCH->positions)
                                                                : mg_copy_as(BATCH->host_positions, MG_I64));
}

PyType_Spec mg_batch_spec = {
    "megac._C.Batch",
    sizeof(batch_object),
    0,
    MG_TYPE_FLAGS,
    (PyType_Slot[]){
        {Py_tp_doc, "Batch(samples, columns, positions=None, lo=None, hi=None, keep=None, window=-1): the positions, "
                    "sequences and attention mask of a micro-batch's tokens."},
        {Py_tp_new, new_batch},
        {Py_tp_dealloc, dealloc},
        {Py_tp_members,
         (PyMemberDef[]){
             {"samples", T_LONG, offsetof(batch_object, batch.samples), READONLY},
             {"columns", T_LONG, offsetof(batch_object, batch.columns), READONLY},
             {"tokens", T_LONG, offsetof(batch_object, batch.tokens), READONLY},
             {0},
         }},
        {Py_tp_getset,
         (PyGetSetDef[]){
             {"positions", get_positions, NULL, "The position ids, [axes, tokens]."},
             {"starts", host_start, NULL, "[tokens]: the first token of each token's sequence."},
             {"ranges", host_ranges, NULL,
              "[4, tokens]: each query's range of keys, then each key's range of queries."},
             {0},
         }},
        {Py_tp_methods,
         (PyMethodDef[]){
             {"_share_of", new_share, METH_VARARGS | METH_CLASS,
              "_share_of(whole, group, owners, parts): the tokens whose owner is this context-parallel rank."},
             {"_fork", fork_batch, METH_VARARGS, "_fork(number): the same tokens, with another random key."},
             {"_with_window", with_window, METH_VARARGS,
              "_with_window(window): the same tokens, under a sliding window."},
             {"pack", pack, METH_O, "[samples, columns, ...] to [tokens, ...], dropping padding."},
             {"set_kv_cache_ranges", set_kv_cache_ranges, METH_VARARGS,
              "set_kv_cache_ranges(ranges, attends_to_cache): attention stores token t in row ranges[1, t] - 1 of its "
              "KV cache. With attends_to_cache, as in decode, the token attends to all rows from ranges[0, t]."},
             {"set_graph_inputs", set_graph_inputs, METH_VARARGS,
              "set_graph_inputs(positions, cache_ranges): the kernels read these views of a CUDA graph's input. The "
              "batch's own values then only bound the positions and the lengths of the ranges."},
             {"split_for_sequence_parallel", split_for_sequence_parallel, METH_VARARGS,
              "Records that each rank of a group holds a shard of the tokens. Returns the rows of a shard."},
             {"unpack", unpack, METH_O, "[tokens, ...] to [samples, columns, ...], with zeros for padding."},
             {0},
         }},
        {0},
    },
};

static mg_tensor *find_document_starts(mg_tensor *tokens, int64_t eod) {
    mg_tensor *starts = mg_empty_like(tokens);
    if (!starts)
        return NULL;
    const int64_t *ids = mg_data(tokens), columns = mg_cols(tokens);
    int64_t *start = mg_data(starts);
    for (int64_t i = 0, count = mg_numel(tokens); i < count; i++)
        start[i] = i % columns == 0 || ids[i - 1] == eod ? i % columns : start[i - 1];
    return starts;
}

static PyObject *document_starts(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *tokens;
    long eod;
    if (!PyArg_ParseTuple(args, "Ol", &tokens, &eod))
        return NULL;
    return MG_TENSOR_RESULT(find_document_starts(mg_py_host_integers("the token ids", tokens, MG_I64), eod));
}

PyMethodDef mg_batch_functions[] = {
    {"document_starts", document_starts, METH_VARARGS,
     "document_starts(tokens, eod): for each token, the column at which its document starts. An eod token ends a "
     "document."},
    {0},
};
