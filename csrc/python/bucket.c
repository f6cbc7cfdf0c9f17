/* The Bucket type. megac/optim/param_buffer.py plans the layout, and csrc/optim manages the buffers. */
#include "optimizer.h"
#include "csrc/optim/fp8_gather.h"

typedef struct {
    PyObject ob_base;
    mg_bucket bucket;
    PyObject *states; /* a tuple, which owns the strings that the bucket's states point to */
} bucket_object;
#define BUCKET (&((bucket_object *)self)->bucket)

mg_bucket *mg_py_bucket(PyObject *self) {
    if (!PyObject_TypeCheck(self, mg_py->types[MG_BUCKET_TYPE]))
        return mg_fail(MG_ETYPE, "expected a Bucket, got %s", Py_TYPE(self)->tp_name);
    return BUCKET;
}

/* ---- The layout. Each parser reads one item of a tuple, and returns 0 on failure, as PyArg_Parse does. ---- */

static int parse_slot(PyObject *item, mg_slot *slot) {
    PyObject *parameter, *positions;
    if (!PyArg_Parse(item, "(Ol(Oll))", &parameter, &slot->offset, &positions, &slot->whole_width, &slot->inner))
        return 0;
    mg_tensor *t = mg_py_tensor(parameter), *on_device = NULL;
    if (t && positions != Py_None &&
        !(on_device = mg_to_device(mg_py_host_integers("positions", positions, MG_I32), mg_device_of(t))))
        return 0;
    slot->positions = mg_retain(on_device);
    return (slot->parameter = mg_retain(t)) != NULL;
}

static int parse_segment(PyObject *item, mg_segment *out) {
    return PyArg_Parse(item, "((ll)ip)", &out->range.start, &out->range.end, &out->param_group, &out->decays);
}

static int parse_range(PyObject *item, mg_range *out) { return PyArg_Parse(item, "(ll)", &out->start, &out->end); }

static int parse_reduction(PyObject *item, mg_extra_reduction *out) {
    return PyArg_Parse(item, "((ll)O&)", &out->range.start, &out->range.end, mg_py_group, &out->group);
}

static int parse_state(PyObject *item, mg_optimizer_state *state) {
    return PyArg_Parse(item, "(si)", &state->name, &state->format);
}

/* Fills the bucket's array `field`, and its count, from a tuple or NULL. Evaluates to whether that succeeded. */
#define PARSE_ARRAY(field, tuple, parse)                                                                             \
    __extension__({                                                                                                  \
        const Py_ssize_t size_ = (tuple) ? PyTuple_GET_SIZE(tuple) : 0;                                              \
        bucket->field = mg_calloc((size_t)size_, sizeof *bucket->field);                                             \
        int *count_ = &bucket->n_##field;                                                                            \
        while (bucket->field && *count_ < size_ && parse(PyTuple_GET_ITEM(tuple, *count_), bucket->field + *count_)) \
            ++*count_;                                                                                               \
        (bucket->field != NULL) && (*count_ == size_);                                                               \
    })

static int init(PyObject *self, PyObject *args, PyObject *kwargs) {
    mg_bucket *bucket = BUCKET;
    PyTypeObject *const tuple = &PyTuple_Type;
    PyObject *slots, *segments = NULL, *norm_ranges = NULL, *extra_reductions = NULL, *states = NULL;
    int gathers_fp8 = 0, trainable = 0, spans_layers = 0;
    if (!MG_PARSE(
            "O!l|$O&ilppiO&iO!O!O!O!p",
            MG_NAMES("slots", "size", "replica_group", "zero_stage", "layer", "spans_layers", "trainable", "rule",
                     "grad_dtype", "master", "states", "segments", "norm_ranges", "extra_reductions", "gathers_fp8"),
            tuple, &slots, &bucket->size, mg_py_group, &bucket->replica_group, &bucket->zero_stage, &bucket->layer,
            &spans_layers, &trainable, &bucket->rule, mg_py_dtype, &bucket->grad_dtype, &bucket->master.format, tuple,
            &states, tuple, &segments, tuple, &norm_ranges, tuple, &extra_reductions, &gathers_fp8))
        return -1;
    ((bucket_object *)self)->states = Py_XNewRef(states);
    bucket->spans_layers = spans_layers;
    bucket->trainable = trainable;
    bucket->gathers_fp8 = gathers_fp8 && bucket->zero_stage;
    const bool parsed = PARSE_ARRAY(slots, slots, parse_slot) && PARSE_ARRAY(states, states, parse_state) &&
                        PARSE_ARRAY(segments, segments, parse_segment) &&
                        PARSE_ARRAY(norm_ranges, norm_ranges, parse_range) &&
                        PARSE_ARRAY(extra_reductions, extra_reductions, parse_reduction);
    return parsed ? mg_init_bucket(bucket) : -1;
}

static PyObject *new_bucket(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    return mg_py_new(type, init, args, kwargs);
}

static void dealloc(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    mg_destroy_bucket(BUCKET);
    Py_CLEAR(((bucket_object *)self)->states);
    type->tp_free(self);
    Py_DECREF(type);
}

/* ---- Methods ---- */

static PyObject *set_previous(PyObject *self, PyObject *other) {
    mg_bucket *previous = mg_py_bucket(other);
    if (!previous)
        return mg_py_raise();
    if (previous->next || BUCKET->previous)
        return PyErr_Format(PyExc_ValueError, "a bucket has at most one neighbor on each side");
    BUCKET->previous = previous;
    previous->next = BUCKET;
    Py_RETURN_NONE;
}

static PyObject *acquire(PyObject *self, PyObject *args) {
    int prefetch = 0;
    return PyArg_ParseTuple(args, "|p", &prefetch) ? MG_NONE_RESULT(mg_acquire_weights(BUCKET, prefetch)) : NULL;
}

static PyObject *release(PyObject *self, PyObject *Py_UNUSED(arg)) {
    return MG_NONE_RESULT(mg_release_weights(BUCKET));
}

static PyObject *zero_grad(PyObject *self, PyObject *Py_UNUSED(arg)) { return MG_NONE_RESULT(mg_zero_grads(BUCKET)); }

int mg_py_parameter(PyObject *object, void *tensor) {
    if (!mg_py_is_tensor(object)) {
        PyErr_Format(PyExc_TypeError, "expected a parameter, got %s", Py_TYPE(object)->tp_name);
        return 0;
    }
    *(mg_tensor **)tensor = ((mg_py_tensor_object *)object)->tensor;
    return 1;
}

static PyObject *trains(PyObject *self, PyObject *parameter) {
    mg_tensor *t;
    return mg_py_parameter(parameter, (void *)&t) ? PyBool_FromLong(t && t->node && t->node->bucket == BUCKET) : NULL;
}

static PyObject *read_with(__typeof__(mg_read_buffer) *reader, PyObject *self, PyObject *args) {
    mg_tensor *parameter;
    const char *name;
    return PyArg_ParseTuple(args, "O&s", mg_py_parameter, &parameter, &name)
               ? MG_TENSOR_RESULT(reader(BUCKET, parameter, name))
               : NULL;
}

static PyObject *write_with(__typeof__(mg_write_buffer) *writer, PyObject *self, PyObject *args) {
    mg_tensor *parameter;
    const char *name;
    PyObject *values;
    return PyArg_ParseTuple(args, "O&sO", mg_py_parameter, &parameter, &name, &values)
               ? MG_NONE_RESULT(writer(BUCKET, parameter, name, mg_py_tensor(values)))
               : NULL;
}

static PyObject *read_method(PyObject *self, PyObject *args) { return read_with(mg_read_buffer, self, args); }
static PyObject *read_piece(PyObject *self, PyObject *args) { return read_with(mg_read_piece, self, args); }
static PyObject *write_method(PyObject *self, PyObject *args) { return write_with(mg_write_buffer, self, args); }
static PyObject *write_piece(PyObject *self, PyObject *args) { return write_with(mg_write_piece, self, args); }

static int gather_pairs_in_fp8(mg_bucket *bucket, PyObject *pairs, mg_fp8_state **states) {
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(pairs); i++) {
        mg_tensor *weight;
        PyObject *state;
        if (!PyArg_Parse(PyTuple_GET_ITEM(pairs, i), "(O&O!)", mg_py_parameter, &weight,
                         mg_py->types[MG_FP8_STATE_TYPE], &state))
            return -1;
        const mg_slot *slot = mg_find_slot(bucket, weight);
        if (slot && weight->shape.ndim > 1)
            states[slot - bucket->slots] = mg_py_fp8_state(state);
    }
    for (int i = 0; i < bucket->n_slots; i++)
        if (!states[i] || !bucket->gathers_fp8)
            return mg_refuse(MG_ESTATE, "optimizer: the bucket has a parameter that is not an FP8 layer's weight");
    return mg_gather_in_fp8(bucket, states);
}

static PyObject *gather_in_fp8(PyObject *self, PyObject *args) {
    PyObject *pairs;
    if (!PyArg_ParseTuple(args, "O!", &PyTuple_Type, &pairs))
        return NULL;
    mg_fp8_state **states = mg_calloc((size_t)BUCKET->n_slots, sizeof(mg_fp8_state *));
    PyObject *result = MG_NONE_RESULT(states ? gather_pairs_in_fp8(BUCKET, pairs, states) : -1);
    free(states);
    return result;
}

static PyObject *gather_in_16_bits(PyObject *self, PyObject *Py_UNUSED(arg)) {
    return MG_NONE_RESULT(BUCKET->gathers_fp8 ? mg_gather_in_16_bits(BUCKET) : 0);
}

static PyObject *check_exact(PyObject *Py_UNUSED(self), PyObject *parameter) {
    mg_tensor *weight;
    return mg_py_parameter(parameter, &weight) ? MG_NONE_RESULT(mg_check_exact_weight(weight)) : NULL;
}

static PyObject *wait_for_weights(PyObject *self, PyObject *Py_UNUSED(arg)) {
    return MG_NONE_RESULT(mg_wait_for_weights(BUCKET));
}

static PyMethodDef methods[] = {
    {"gather_in_fp8", gather_in_fp8, METH_VARARGS,
     "gather_in_fp8(pairs): cast the shard, by pairs of a weight and its FP8State. Below ZeRO-3, start its "
     "all-gather."},
    {"gather_in_16_bits", gather_in_16_bits, METH_NOARGS, "Undo gather_in_fp8."},
    {"check_exact", check_exact, METH_O, "check_exact(parameter): raise if gather_in_fp8 has left it rounded."},
    {"wait_for_weights", wait_for_weights, METH_NOARGS, "Complete the all-gather, if it is running."},
    {"set_previous", set_previous, METH_O, "Name the bucket that runs just before this one, for ZeRO-3's prefetching."},
    {"acquire", acquire, METH_VARARGS,
     "acquire(prefetch=False): all-gather the weights and keep them until release. With `prefetch`, start on the next "
     "bucket's."},
    {"release", release, METH_NOARGS, "Undo one acquire."},
    {"zero_grad", zero_grad, METH_NOARGS, "Discard the gradients."},
    {"trains", trains, METH_O, "Whether a parameter's gradient still goes to this bucket."},
    {"read", read_method, METH_VARARGS,
     "read(parameter, name): a copy of its optimizer state of that name, or of its 'master', 'grad' or 'weight'. All "
     "ranks of the replica group must call."},
    {"write", write_method, METH_VARARGS, "write(parameter, name, values): the reverse, without communication."},
    {"read_piece", read_piece, METH_VARARGS, "As read, for the flat piece that this rank stores, and in fp32."},
    {"write_piece", write_piece, METH_VARARGS, "The reverse. The optimizer's all_gather_weights must follow."},
    {0},
};

static PyMemberDef members[] = {
    {"zero_stage", T_INT, offsetof(bucket_object, bucket.zero_stage), READONLY},
    {"trainable", T_BOOL, offsetof(bucket_object, bucket.trainable), READONLY},
    {0},
};

PyType_Spec mg_bucket_spec = {
    "megac._C.Bucket",
    sizeof(bucket_object),
    0,
    MG_TYPE_FLAGS,
    (PyType_Slot[]){
        {Py_tp_doc, "Flat buffers that hold some of one layer's parameters, their gradients and optimizer state."},
        {Py_tp_new, new_bucket},
        {Py_tp_dealloc, dealloc},
        {Py_tp_methods, methods},
        {Py_tp_members, members},
        {0},
    },
};
