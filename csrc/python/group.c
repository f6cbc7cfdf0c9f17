/* The ProcessGroup type, and the table of collectives filled from a Python object: MPI's engine, or a plan's. */
#include "bindings.h"

typedef struct {
    mg_communicator table;
    PyObject *object;
} python_engine;

static mg_communicator *engine_over(PyObject *object);

static PyObject *buffer_of(void *data, int64_t bytes) {
    return data ? PyMemoryView_FromMemory(data, bytes, PyBUF_WRITE) : Py_NewRef(Py_None);
}

static void *start_in_python(mg_communicator *self, const mg_transfer *t, double Py_UNUSED(timeout)) {
    const int64_t bytes = t->count * mg_dtype_size(t->dtype), all = bytes * self->size;
    PyObject *in = buffer_of(t->in, t->kind == MG_REDUCE_SCATTER ? all : bytes);
    PyObject *out = buffer_of(t->out, t->kind == MG_ALL_GATHER ? all : bytes);
    return PyObject_CallMethod(((python_engine *)self)->object, "start", "iONNi", t->kind, mg_py->dtypes[t->dtype], in,
                               out, t->peer);
}

static int wait_in_python(mg_communicator *self, void *request, double timeout) {
    PyObject *done = PyObject_CallMethod(((python_engine *)self)->object, "wait", "Nd", request, timeout);
    Py_XDECREF(done);
    return done ? 0 : -1;
}

static mg_communicator *split_in_python(mg_communicator *self, int color, double timeout) {
    PyObject *part = PyObject_CallMethod(((python_engine *)self)->object, "split", "id", color, timeout);
    mg_communicator *engine = part ? engine_over(part) : NULL;
    Py_XDECREF(part);
    return engine;
}

static mg_communicator *engine_over(PyObject *object) {
    mg_communicator table = {.start = start_in_python, .wait = wait_in_python, .split = split_in_python};
    PyObject *place = PyObject_CallMethod(object, "place", NULL);
    int on_gpu = 0;
    python_engine *engine =
        place && PyArg_Parse(place, "(iip)", &table.rank, &table.size, &on_gpu) ? mg_calloc(1, sizeof *engine) : NULL;
    table.on_gpu = table.sums_16_bits = on_gpu;
    Py_XDECREF(place);
    if (engine)
        *engine = (python_engine){table, Py_NewRef(object)};
    return (mg_communicator *)engine;
}

typedef struct {
    PyObject ob_base;
    mg_group group;
} group_object;

static const mg_group *group_of(PyObject *self) {
    const mg_group *group = &((group_object *)self)->group;
    return group->communicator && group->communicator->size > 1 ? group : NULL;
}

int mg_py_group(PyObject *object, void *group) {
    const bool given = object && object != Py_None;
    if (given && !PyObject_TypeCheck(object, mg_py->types[MG_GROUP_TYPE])) {
        PyErr_Format(PyExc_TypeError, "expected a group of ranks, got %s", Py_TYPE(object)->tp_name);
        return 0;
    }
    *(const mg_group **)group = given ? group_of(object) : NULL;
    return 1;
}

/* Graphs and units point into the object, so one with an engine is given a reference that is never dropped. */
static PyObject *wrap(PyTypeObject *type, mg_communicator *communicator, double timeout) {
    PyObject *self = communicator ? type->tp_alloc(type, 0) : mg_py_raise();
    if (self)
        ((group_object *)self)->group = (mg_group){communicator, timeout};
    return Py_XNewRef(self);
}

static PyObject *over(PyObject *type, PyObject *args) {
    PyObject *object;
    double timeout;
    return PyArg_ParseTuple(args, "Od", &object, &timeout) ? wrap((PyTypeObject *)type, engine_over(object), timeout)
                                                           : NULL;
}

static const mg_comm_backend *gpu_engine(void) {
    return mg_cuda.kernels ? mg_cuda.kernels->comm_backend : mg_fail(MG_EDEVICE, "the cuda device is not open");
}

static PyObject *new_world_id(PyObject *Py_UNUSED(type), PyObject *Py_UNUSED(arg)) {
    char id[MG_WORLD_ID_BYTES];
    const mg_comm_backend *engine = gpu_engine();
    return engine && engine->new_world_id(id) == 0 ? PyBytes_FromStringAndSize(id, sizeof id) : mg_py_raise();
}

static PyObject *join_gpus(PyObject *type, PyObject *args) {
    const char *id;
    Py_ssize_t bytes;
    int rank, size;
    double timeout;
    if (!PyArg_ParseTuple(args, "y#iid", &id, &bytes, &rank, &size, &timeout))
        return NULL;
    if (bytes != MG_WORLD_ID_BYTES || rank < 0 || rank >= size)
        return PyErr_Format(PyExc_ValueError, "rank %d of %d cannot join by an id of %zd bytes", rank, size, bytes);
    const mg_comm_backend *engine = gpu_engine();
    return wrap((PyTypeObject *)type, engine ? engine->join_world(id, rank, size, timeout) : NULL, timeout);
}

static PyObject *split_for_host(PyObject *self, PyObject *Py_UNUSED(arg)) {
    const mg_group *group = group_of(self);
    if (!group || !group->communicator->on_gpu)
        return Py_NewRef(self);
    return wrap(Py_TYPE(self), group->communicator->split_for_host(group->communicator, group->timeout),
                group->timeout);
}

static PyObject *split(PyObject *self, PyObject *args) {
    const mg_group *group = group_of(self);
    int color;
    if (!PyArg_ParseTuple(args, "i", &color))
        return NULL;
    if (!group)
        return Py_NewRef(self);
    mg_communicator *part = group->communicator->split(group->communicator, color, group->timeout);
    return wrap(Py_TYPE(self), part, group->timeout);
}

static const char REQUEST[] = "megac.request";
static void free_request(PyObject *capsule) { free(PyCapsule_GetPointer(capsule, REQUEST)); }

static int start_with(mg_request *request, PyObject *self, unsigned kind, PyObject *out, PyObject *in, int peer) {
    if (kind > MG_RECV)
        return mg_refuse(MG_EVALUE, "there is no collective %u", kind);
    mg_tensor *to = kind == MG_SEND ? NULL : mg_py_tensor(out), *from = kind == MG_RECV ? NULL : mg_py_tensor(in);
    return mg_comm_start(request, group_of(self), kind, to, from, peer);
}

static PyObject *start(PyObject *self, PyObject *args) {
    PyObject *out, *in;
    int kind, peer = 0;
    if (!PyArg_ParseTuple(args, "iOO|i", &kind, &out, &in, &peer))
        return NULL;
    mg_request *request = mg_calloc(1, sizeof *request);
    PyObject *capsule = request ? PyCapsule_New(request, REQUEST, free_request) : mg_py_raise();
    if (!capsule) {
        free(request);
        return NULL;
    }
    PyObject *started = MG_NONE_RESULT(start_with(request, self, (unsigned)kind, out, in, peer));
    if (!started)
        Py_CLEAR(capsule);
    Py_XDECREF(started);
    return capsule;
}

static PyObject *finish(PyObject *Py_UNUSED(self), PyObject *capsule) {
    mg_request *request = PyCapsule_GetPointer(capsule, REQUEST);
    return request ? MG_NONE_RESULT(mg_comm_wait(request)) : NULL;
}

static PyObject *apply_mapping(PyObject *self, PyObject *args) {
    PyObject *x;
    unsigned forward, backward;
    long rows = -1;
    if (!PyArg_ParseTuple(args, "OII|l", &x, &forward, &backward, &rows))
        return NULL;
    const bool shrinks = forward >= MG_MAP_SCATTER, grows = forward == MG_MAP_ALL_GATHER;
    if (mg_max(forward, backward) > MG_MAP_REDUCE_SCATTER || shrinks != (backward == MG_MAP_ALL_GATHER) ||
        grows != (backward >= MG_MAP_SCATTER))
        return PyErr_Format(PyExc_ValueError, "crossing %u cannot be undone by %u", forward, backward);
    return MG_TENSOR_RESULT(mg_apply_mapping(mg_py_tensor(x), group_of(self), forward, backward, rows));
}

static PyObject *get_rank(PyObject *self, void *Py_UNUSED(closure)) {
    return PyLong_FromLong(mg_group_rank(group_of(self)));
}

static PyObject *get_size(PyObject *self, void *Py_UNUSED(closure)) {
    return PyLong_FromLong(mg_group_size(group_of(self)));
}

static PyMethodDef methods[] = {
    {"over", over, METH_VARARGS | METH_CLASS, "over(engine, timeout): the group of a Python communicator."},
    {"new_world_id", new_world_id, METH_NOARGS | METH_STATIC, "An id by which GPU ranks can meet."},
    {"join_gpus", join_gpus, METH_VARARGS | METH_CLASS,
     "join_gpus(id, rank, size, timeout): the group of all GPU ranks."},
    {"split_for_host", split_for_host, METH_NOARGS, "The same members, moving host tensors without waiting for a GPU."},
    {"split", split, METH_VARARGS, "split(color): the group of the members that pass the same color."},
    {"start", start, METH_VARARGS, "start(kind, out, in, peer=0): begin a collective, and return its request."},
    {"wait", finish, METH_O, "Wait for a request."},
    {"apply_mapping", apply_mapping, METH_VARARGS,
     "apply_mapping(x, forward, backward, rows=-1): move x among the ranks one way, and its gradient another."},
    {0},
};

PyType_Spec mg_group_spec = {
    "megac._C.ProcessGroup",
    sizeof(group_object),
    0,
    MG_TYPE_FLAGS,
    (PyType_Slot[]){
        {Py_tp_doc, "Ranks that communicate. ProcessGroup() is this rank alone."},
        {Py_tp_new, PyType_GenericNew},
        {Py_tp_methods, methods},
        {Py_tp_members, (PyMemberDef[]){{"timeout", T_DOUBLE, offsetof(group_object, group.timeout)}, {0}}},
        {Py_tp_getset, (PyGetSetDef[]){{"rank", get_rank}, {"size", get_size}, {0}}},
        {0},
    },
};
