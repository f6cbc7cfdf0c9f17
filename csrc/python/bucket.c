/* The Bucket type. Python works out the layout; the buffers, and all that happens to them, are the core's. */
#include "bindings.h"
#include "csrc/optim/bucket.h"

typedef struct {
    PyObject ob_base;
    mg_bucket bucket;
} bucket_object;
#define BUCKET (&((bucket_object *)self)->bucket)

mg_bucket *mg_py_bucket(PyObject *self) {
    if (!PyObject_TypeCheck(self, mg_py->types[MG_BUCKET_TYPE]))
        return mg_fail(MG_ETYPE, "expected a Bucket, got %s", Py_TYPE(self)->tp_name);
    return BUCKET;
}

static int read_spans(PyObject *tuple, mg_span **spans, int *count) {
    if (!(*spans = mg_calloc((size_t)PyTuple_GET_SIZE(tuple), sizeof **spans)))
        return -1;
    for (mg_span *span = *spans; *count < PyTuple_GET_SIZE(tuple); ++*count, span++)
        if (!PyArg_Parse(PyTuple_GET_ITEM(tuple, *count), "(llO&)", &span->first, &span->end, mg_py_group,
                         &span->group))
            return -1;
    return 0;
}

static int read_slots(PyObject *tuple, mg_bucket *bucket) {
    if (!(bucket->slots = mg_calloc((size_t)PyTuple_GET_SIZE(tuple), sizeof *bucket->slots)))
        return -1;
    for (mg_slot *slot = bucket->slots; bucket->n_slots < PyTuple_GET_SIZE(tuple); bucket->n_slots++, slot++) {
        PyObject *parameter;
        if (!PyArg_Parse(PyTuple_GET_ITEM(tuple, bucket->n_slots), "(Ol)", &parameter, &slot->first) ||
            !(slot->parameter = mg_retain(mg_py_tensor(parameter))))
            return -1;
    }
    return 0;
}

static int fill(mg_bucket *bucket, PyObject *args, PyObject *kwargs) {
    PyObject *slots, *counted, *summed;
    int is_scattered, two_moments;
    if (!MG_PARSE("O!llO!O!O&ilpp",
                  MG_NAMES("slots", "size", "decayed", "counted", "summed", "data", "stage", "layer", "is_scattered",
                           "two_moments"),
                  &PyTuple_Type, &slots, &bucket->size, &bucket->decayed, &PyTuple_Type, &counted, &PyTuple_Type,
                  &summed, mg_py_group, &bucket->data, &bucket->stage, &bucket->layer, &is_scattered, &two_moments) ||
        read_slots(slots, bucket) < 0 || read_spans(counted, &bucket->counted, &bucket->n_counted) < 0 ||
        read_spans(summed, &bucket->summed, &bucket->n_summed) < 0)
        return -1;
    bucket->is_scattered = is_scattered;
    return mg_fill_bucket(bucket, 1 + two_moments);
}

static PyObject *new_bucket(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *self = type->tp_alloc(type, 0), *done = self ? MG_NONE_RESULT(fill(BUCKET, args, kwargs)) : NULL;
    if (!done)
        Py_CLEAR(self);
    Py_XDECREF(done);
    return self;
}

static void dealloc(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    mg_clear_bucket(BUCKET);
    type->tp_free(self);
    Py_DECREF(type);
}

static PyObject *follow(PyObject *self, PyObject *other) {
    mg_bucket *before = mg_py_bucket(other);
    if (before && (before->after || BUCKET->before))
        return PyErr_Format(PyExc_ValueError, "a bucket has at most one neighbour on each side");
    if (!before)
        return mg_py_raise();
    BUCKET->before = before;
    before->after = BUCKET;
    Py_RETURN_NONE;
}

static PyObject *acquire(PyObject *self, PyObject *args) {
    int ahead = 0;
    PyObject *done = PyArg_ParseTuple(args, "|p", &ahead)
                         ? MG_NONE_RESULT(mg_fetch_weights(BUCKET, ahead && !mg_in_backward() ? BUCKET->after : NULL))
                         : NULL;
    BUCKET->users += done != NULL;
    return done;
}

/* After a recomputation the backward pass comes here next, and lets the weights go when it leaves. */
static PyObject *release(PyObject *self, PyObject *Py_UNUSED(arg)) {
    BUCKET->users -= BUCKET->users > 0;
    return MG_NONE_RESULT(mg_in_backward() ? 0 : mg_drop_weights(BUCKET));
}

static PyObject *zero_grad(PyObject *self, PyObject *Py_UNUSED(arg)) {
    return MG_NONE_RESULT(mg_forget_gradients(BUCKET));
}

static PyObject *holds(PyObject *self, PyObject *args) {
    PyObject *parameter;
    if (!PyArg_ParseTuple(args, "O!", mg_py->types[MG_TENSOR_TYPE], &parameter))
        return NULL;
    const mg_tensor *t = ((mg_py_tensor_object *)parameter)->tensor;
    return PyBool_FromLong(t && t->node && t->node->bucket == BUCKET);
}

enum { MASTER, FIRST_MOMENT, SECOND_MOMENT, GRADIENT, WEIGHT };

static mg_tensor *state_of(mg_bucket *bucket, int slot, int which) {
    mg_tensor *const states[] = {bucket->master, bucket->moments[0], bucket->moments[1], bucket->kept_grads,
                                 bucket->kept_weights};
    if (slot < 0 || slot >= bucket->n_slots || which < MASTER || which > WEIGHT || !states[which])
        return mg_fail(MG_EVALUE, "optimizer: there is no state %d for parameter %d of this bucket", which, slot);
    return mg_refresh_master(bucket) < 0 ? NULL : states[which];
}

static mg_tensor *read_state(mg_bucket *bucket, int slot, int which) {
    const mg_tensor *state = state_of(bucket, slot, which);
    mg_tensor *values = state ? mg_read_slot(bucket, state, slot) : NULL;
    return values && !bucket->stage ? mg_copy_as(values, values->dtype) : values; /* the next step changes the state */
}

static PyObject *read_method(PyObject *self, PyObject *args) {
    int slot, which;
    return PyArg_ParseTuple(args, "ii", &slot, &which) ? MG_TENSOR_RESULT(read_state(BUCKET, slot, which)) : NULL;
}

static int write_state(mg_bucket *bucket, int slot, int which, mg_tensor *values) {
    const bool sets_weight = which == MASTER || which == WEIGHT;
    mg_tensor *state = state_of(bucket, slot, sets_weight ? MASTER : which);
    if (!state || mg_comm_wait(&bucket->all_gather) < 0 || mg_write_slot(bucket, state, slot, values) < 0)
        return -1;
    if (!sets_weight)
        return 0;
    bucket->version = ++bucket->weights->storage->version;
    if (bucket->stage == 3 && mg_write_slot(bucket, bucket->kept_weights, slot, values) < 0)
        return -1;
    return mg_has_memory(bucket->weights) ? mg_copy_into(bucket->slots[slot].parameter, values) : 0;
}

static PyObject *write_method(PyObject *self, PyObject *args) {
    int slot, which;
    PyObject *values;
    return PyArg_ParseTuple(args, "iiO", &slot, &which, &values)
               ? MG_NONE_RESULT(write_state(BUCKET, slot, which, mg_py_tensor(values)))
               : NULL;
}

static PyMethodDef methods[] = {
    {"follow", follow, METH_O, "Say which bucket runs just before this one."},
    {"acquire", acquire, METH_VARARGS,
     "acquire(ahead=False): make the weights whole until release, and start on the next bucket's."},
    {"release", release, METH_NOARGS, "Undo one acquire."},
    {"zero_grad", zero_grad, METH_NOARGS, "Forget the gradients."},
    {"holds", holds, METH_VARARGS, "Whether a parameter's gradient still comes here."},
    {"read", read_method, METH_VARARGS,
     "read(slot, which): the master copy (0), a moment (1, 2), the gradient (3) or the weight (4), from all data "
     "ranks."},
    {"write", write_method, METH_VARARGS, "write(slot, which, values): the reverse, without communication."},
    {0},
};

PyType_Spec mg_bucket_spec = {
    "megac._C.Bucket",
    sizeof(bucket_object),
    0,
    MG_TYPE_FLAGS,
    (PyType_Slot[]){
        {Py_tp_doc, "One layer's parameters of one dtype, with their gradients and optimizer state, in flat buffers."},
        {Py_tp_new, new_bucket},
        {Py_tp_dealloc, dealloc},
        {Py_tp_methods, methods},
        {Py_tp_members, (PyMemberDef[]){{"stage", T_INT, offsetof(bucket_object, bucket.stage), READONLY}, {0}}},
        {0},
    },
};
