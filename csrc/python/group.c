/* The ProcessGroup type, and the functions of csrc/comm/status.h. */
#include "bindings.h"
#include "csrc/comm/status.h"
#include "csrc/ops/tp_mappings.h"

static PyObject *list_of_ints(const int *values, int length) {
    PyObject *list = PyList_New(length);
    for (int i = 0; list && i < length; i++) {
        PyObject *value = PyLong_FromLong(values[i]);
        if (!value || PyList_SetItem(list, i, value) < 0)
            Py_CLEAR(list);
    }
    return list;
}

/* ---- A communicator that is written in Python: the MPI backend, or the fake one of `megac plan` ---- */

typedef struct {
    mg_communicator base;
    PyObject *object;
} python_communicator;
#define PYTHON_OBJECT (((python_communicator *)self)->object)

static mg_communicator *communicator_from(PyObject *object);

static PyObject *memory_view(void *data, int64_t bytes) {
    return data ? PyMemoryView_FromMemory(data, bytes, PyBUF_WRITE) : Py_NewRef(Py_None);
}

static void *python_start(mg_communicator *self, const mg_transfer *t, double Py_UNUSED(timeout)) {
    PyObject *in = memory_view(t->in, mg_input_bytes(t, self->size));
    PyObject *out = memory_view(t->out, mg_output_bytes(t, self->size));
    const Py_ssize_t count_bytes = self->size * (Py_ssize_t)sizeof *t->sent;
    if (t->sent)
        return PyObject_CallMethod(PYTHON_OBJECT, "start_uneven_all_to_all", "NNly#y#", in, out,
                                   t->count * mg_dtype_size(t->dtype), t->sent, count_bytes, t->received, count_bytes);
    return PyObject_CallMethod(PYTHON_OBJECT, "start", "iONNi", t->kind, mg_py->dtypes[t->dtype], in, out, t->peer);
}

static int python_wait(mg_communicator *self, void *request, double timeout) {
    PyObject *result = PyObject_CallMethod(PYTHON_OBJECT, "wait", "Nd", request, timeout);
    Py_XDECREF(result);
    return result ? 0 : -1;
}

static mg_communicator *python_split(mg_communicator *self, const int *colors, const char *name, double timeout) {
    PyObject *child =
        PyObject_CallMethod(PYTHON_OBJECT, "split", "Nsd", list_of_ints(colors, self->size), name, timeout);
    mg_communicator *communicator = child ? communicator_from(child) : NULL;
    Py_XDECREF(child);
    return communicator;
}

static mg_communicator *communicator_from(PyObject *object) {
    mg_communicator base = {.start = python_start, .wait = python_wait, .split = python_split};
    PyObject *info = PyObject_CallMethod(object, "info", NULL);
    int on_gpu = 0;
    const bool is_parsed = info && PyArg_Parse(info, "(iip)", &base.rank, &base.size, &on_gpu);
    Py_XDECREF(info);
    python_communicator *communicator = is_parsed ? mg_calloc(1, sizeof *communicator) : NULL;
    base.on_gpu = base.reduces_16_bits = on_gpu;
    if (communicator)
        *communicator = (python_communicator){base, Py_NewRef(object)};
    return (mg_communicator *)communicator;
}

/* ---- Creating groups ---- */

#define GROUP (((mg_py_group_object *)self)->group)

/* The group as ops take it. */
static const mg_group *group_or_null(PyObject *self) { return GROUP->size > 1 ? GROUP : NULL; }

int mg_py_group(PyObject *object, void *group) {
    const bool given = object && object != Py_None;
    if (given && !PyObject_TypeCheck(object, mg_py->types[MG_GROUP_TYPE])) {
        PyErr_Format(PyExc_TypeError, "expected a process group, got %s", Py_TYPE(object)->tp_name);
        return 0;
    }
    *(const mg_group **)group = given ? group_or_null(object) : NULL;
    return 1;
}

PyObject *mg_py_wrap_group(PyTypeObject *type, mg_group *group) {
    if (!group)
        return mg_py_raise();
    if (!group->object && (group->object = type->tp_alloc(type, 0)))
        ((mg_py_group_object *)group->object)->group = group;
    return Py_XNewRef((PyObject *)group->object);
}

static PyObject *wrap_world(PyObject *type, mg_communicator *communicator, double timeout) {
    return mg_py_wrap_group((PyTypeObject *)type, communicator ? mg_world_group(communicator, timeout) : NULL);
}

static PyObject *new_single_process(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
    return PyArg_ParseTuple(args, "") ? mg_py_wrap_group(type, mg_world_group(NULL, 0)) : NULL;
}

static PyObject *from_communicator(PyObject *type, PyObject *args) {
    PyObject *object;
    double timeout;
    return PyArg_ParseTuple(args, "Od", &object, &timeout) ? wrap_world(type, communicator_from(object), timeout)
                                                           : NULL;
}

static const mg_comm_backend *nccl_backend(void) {
    return mg_cuda.kernels ? mg_cuda.kernels->comm_backend : mg_fail(MG_EDEVICE, "the cuda device is not open");
}

static PyObject *nccl_unique_id(PyObject *Py_UNUSED(type), PyObject *Py_UNUSED(arg)) {
    char id[MG_UNIQUE_ID_BYTES];
    const mg_comm_backend *backend = nccl_backend();
    return backend && backend->get_unique_id(id) == 0 ? PyBytes_FromStringAndSize(id, sizeof id) : mg_py_raise();
}

static PyObject *init_nccl(PyObject *type, PyObject *args) {
    const char *id;
    Py_ssize_t bytes;
    int rank, size;
    double timeout;
    if (!PyArg_ParseTuple(args, "y#iid", &id, &bytes, &rank, &size, &timeout))
        return NULL;
    if (bytes != MG_UNIQUE_ID_BYTES || rank < 0 || rank >= size)
        return PyErr_Format(PyExc_ValueError, "rank %d of %d cannot initialize NCCL with an id of %zd bytes", rank,
                            size, bytes);
    const mg_comm_backend *backend = nccl_backend();
    return wrap_world(type, backend ? backend->init_world(id, rank, size, timeout, mg_comm_flags) : NULL, timeout);
}

static PyObject *split(PyObject *self, PyObject *args) {
    PyObject *list;
    const char *name = "";
    if (!PyArg_ParseTuple(args, "O!|s", &PyList_Type, &list, &name))
        return NULL;
    if (PyList_GET_SIZE(list) != GROUP->size)
        return PyErr_Format(PyExc_ValueError, "split: got %zd colors, expected one for each of %d ranks",
                            PyList_GET_SIZE(list), GROUP->size);
    int *colors = mg_calloc(GROUP->size, sizeof *colors);
    bool is_parsed = colors != NULL;
    for (int i = 0; is_parsed && i < GROUP->size; i++) {
        PyObject *color = PyList_GetItem(list, i);
        is_parsed = color && PyArg_Parse(color, "i", &colors[i]);
    }
    mg_group *group = is_parsed ? mg_split_group(GROUP, colors, name) : NULL;
    free(colors);
    return mg_py_wrap_group(Py_TYPE(self), group);
}

static PyObject *host_group(PyObject *self, PyObject *Py_UNUSED(arg)) {
    if (GROUP->communicator && GROUP->communicator->on_gpu && !GROUP->communicator->split_for_host)
        return PyErr_Format(PyExc_NotImplementedError, "this communicator cannot transfer host tensors");
    return mg_py_wrap_group(Py_TYPE(self), mg_host_group(GROUP));
}

/* ---- Transfers ---- */

static const char REQUEST[] = "megac.request";
static void free_request(PyObject *capsule) { free(PyCapsule_GetPointer(capsule, REQUEST)); }

static int start_request(mg_request *request, PyObject *self, unsigned kind, PyObject *out, PyObject *in, int peer) {
    if (kind > MG_RECV)
        return mg_refuse(MG_EVALUE, "expected a Collective, got %u", kind);
    mg_tensor *to = kind == MG_SEND ? NULL : mg_py_tensor(out), *from = kind == MG_RECV ? NULL : mg_py_tensor(in);
    return mg_comm_start(request, group_or_null(self), kind, to, from, peer);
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
    PyObject *started = MG_NONE_RESULT(start_request(request, self, (unsigned)kind, out, in, peer));
    if (!started)
        Py_CLEAR(capsule);
    Py_XDECREF(started);
    return capsule;
}

static PyObject *wait_request(PyObject *Py_UNUSED(self), PyObject *capsule) {
    mg_request *request = PyCapsule_GetPointer(capsule, REQUEST);
    return request ? MG_NONE_RESULT(mg_comm_wait(request)) : NULL;
}

/* 1 if the mapping multiplies the number of rows by the group's size, -1 if it divides it, and otherwise 0. */
static int row_exponent(mg_mapping mapping) {
    return mapping == MG_MAPPING_ALL_GATHER                                        ? 1
           : mapping == MG_MAPPING_SCATTER || mapping == MG_MAPPING_REDUCE_SCATTER ? -1
                                                                                   : 0;
}

static PyObject *apply_mapping(PyObject *self, PyObject *args) {
    PyObject *x;
    unsigned forward, backward;
    long rows = -1;
    if (!PyArg_ParseTuple(args, "OII|l", &x, &forward, &backward, &rows))
        return NULL;
    if (mg_max(forward, backward) > MG_MAPPING_ALL_TO_ALL || row_exponent(forward) + row_exponent(backward))
        return PyErr_Format(PyExc_ValueError, "mapping %u cannot be the backward of mapping %u", backward, forward);
    return MG_TENSOR_RESULT(mg_apply_mapping(mg_py_tensor(x), group_or_null(self), forward, backward, rows));
}

/* ---- Attributes ---- */

static PyObject *get_rank(PyObject *self, void *Py_UNUSED(closure)) { return PyLong_FromLong(GROUP->rank); }
static PyObject *get_size(PyObject *self, void *Py_UNUSED(closure)) { return PyLong_FromLong(GROUP->size); }
static PyObject *get_ranks(PyObject *self, void *Py_UNUSED(closure)) { return list_of_ints(GROUP->ranks, GROUP->size); }
static PyObject *get_timeout(PyObject *self, void *Py_UNUSED(closure)) { return PyFloat_FromDouble(GROUP->timeout); }

static PyObject *set_timeout(PyObject *self, PyObject *args, PyObject *kwargs) {
    double seconds;
    int recurse = 0;
    if (!MG_PARSE("d|p", MG_NAMES("seconds", "recurse"), &seconds, &recurse))
        return NULL;
    if (recurse)
        mg_set_timeouts(GROUP, seconds);
    GROUP->timeout = seconds;
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"from_communicator", from_communicator, METH_VARARGS | METH_CLASS,
     "from_communicator(communicator, timeout): the world group, on a communicator that is written in Python."},
    {"nccl_unique_id", nccl_unique_id, METH_NOARGS | METH_STATIC, "A new id, which all ranks must pass to init_nccl."},
    {"init_nccl", init_nccl, METH_VARARGS | METH_CLASS,
     "init_nccl(id, rank, size, timeout): the world group, on NCCL."},
    {"split", split, METH_VARARGS,
     "split(colors, name=''): the group of the members that have this rank's color. Every member passes the same list. "
     "The same arguments give the same group again; groups with different names do not wait for each other."},
    {"host_group", host_group, METH_NOARGS, "The same members, for host tensors. Its transfers wait for no kernel."},
    {"set_timeout", MG_KEYWORDS(set_timeout),
     "set_timeout(seconds, recurse=False): with recurse, also of the groups that were split from this one."},
    {"start", start, METH_VARARGS, "start(kind, out, in, peer=0): starts a Collective, and returns its request."},
    {"wait", wait_request, METH_O, "Waits for a request."},
    {"apply_mapping", apply_mapping, METH_VARARGS,
     "apply_mapping(x, forward, backward, rows=-1): applies one TensorMapping to x, and another to its gradient."},
    {0},
};

PyType_Spec mg_group_spec = {
    "megac._C.ProcessGroup",
    sizeof(mg_py_group_object),
    0,
    MG_TYPE_FLAGS,
    (PyType_Slot[]){
        {Py_tp_doc, "Ranks that communicate. ProcessGroup() is the world of a single process."},
        {Py_tp_new, new_single_process},
        {Py_tp_methods, methods},
        {Py_tp_getset,
         (PyGetSetDef[]){{"rank", get_rank}, {"size", get_size}, {"ranks", get_ranks}, {"timeout", get_timeout}, {0}}},
        {0},
    },
};

/* ---- The rank's status ---- */

static PyObject *share_comm_flags(PyObject *Py_UNUSED(module), PyObject *arg) {
    const char *path = PyUnicode_AsUTF8(arg);
    return path ? MG_NONE_RESULT(mg_share_comm_flags(path)) : NULL;
}

static PyObject *set_comm_flag(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned flag;
    int value;
    if (!PyArg_ParseTuple(args, "Ip", &flag, &value))
        return NULL;
    if (flag >= MG_COMM_FLAG_COUNT)
        return PyErr_Format(PyExc_ValueError, "expected a CommFlag, got %u", flag);
    mg_comm_flags[flag] = value;
    Py_RETURN_NONE;
}

static PyObject *set_deadline(PyObject *Py_UNUSED(module), PyObject *args) {
    double seconds;
    const char *message = "";
    return PyArg_ParseTuple(args, "d|s", &seconds, &message) ? MG_NONE_RESULT(mg_set_deadline(seconds, message)) : NULL;
}

PyMethodDef mg_comm_functions[] = {
    {"share_comm_flags", share_comm_flags, METH_O, "Keeps this rank's CommFlags in the launcher's file at this path."},
    {"set_comm_flag", set_comm_flag, METH_VARARGS, "set_comm_flag(flag, value): sets or clears a CommFlag."},
    {"set_deadline", set_deadline, METH_VARARGS,
     "set_deadline(seconds, message=''): ends the process with the message after that time. 0 cancels the deadline."},
    {0},
};
