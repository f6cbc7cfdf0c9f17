/* Exports and imports DLPack capsules, without a copy where possible. The Python protocol is in
 * megac/core/tensor_ops.py. The other library's stream is unknown, so each handover synchronizes the whole GPU. */
#include "tensor.h"

/* ---- The binary interface of DLPack 1.0, and of its unversioned predecessor ---- */

enum { DL_CPU = 1, DL_CUDA = 2, DL_PINNED = 3, DL_READ_ONLY = 1, DL_IS_COPIED = 2 };
static const uint8_t type_codes[] = {
    [MG_F32] = 2, [MG_BF16] = 4, [MG_F16] = 2, [MG_I64] = 0, [MG_I32] = 0, [MG_BOOL] = 6};
static const char *const names[] = {"dltensor", "dltensor_versioned"};
static const char *const used_names[] = {"used_dltensor", "used_dltensor_versioned"};

typedef struct {
    char *data;
    int32_t device_type, device_id, ndim;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} dl_tensor;

typedef struct {
    dl_tensor tensor;
    void *context;
    void (*deleter)(void *self);
} dl_unversioned;

typedef struct {
    uint32_t major, minor;
    void *context;
    void (*deleter)(void *self);
    uint64_t flags;
    dl_tensor tensor;
} dl_versioned;

static void call_deleter(void *managed, bool versioned) {
    void (*deleter)(void *) = versioned ? ((dl_versioned *)managed)->deleter : ((dl_unversioned *)managed)->deleter;
    if (deleter)
        deleter(managed);
}

static int synchronize(const mg_device *device) { return device == &mg_cpu ? 0 : device->kernels->synchronize_all(); }

/* ---- Export ---- */

typedef struct {
    union {
        dl_unversioned unversioned;
        dl_versioned versioned;
    };
    mg_tensor *tensor;
    mg_strided_view view;
} exported_tensor;

/* Any thread may call this, and may do so after the interpreter has ended. */
static void release_export(void *managed) {
    exported_tensor *owner = managed;
    if (Py_IsInitialized()) {
        const PyGILState_STATE state = PyGILState_Ensure();
        synchronize(mg_device_of(owner->tensor)); /* a device error is reported again by the next call */
        mg_release(owner->tensor);
        PyGILState_Release(state);
    }
    free(owner);
}

static void release_if_unconsumed(PyObject *capsule) {
    for (int versioned = 0; versioned < 2; versioned++)
        if (PyCapsule_IsValid(capsule, names[versioned]))
            release_export(PyCapsule_GetPointer(capsule, names[versioned]));
}

static PyObject *export_tensor(mg_tensor *t, bool versioned, bool is_copy) {
    exported_tensor *owner =
        mg_mark_exported(t) == 0 && synchronize(mg_device_of(t)) == 0 ? mg_calloc(1, sizeof *owner) : NULL;
    if (!owner)
        return mg_py_raise();
    *owner = (exported_tensor){.tensor = mg_retain(t), .view = mg_contiguous_view(t->shape)};
    const dl_tensor tensor = {.data = mg_data(t),
                              .device_type = mg_device_of(t) == &mg_cpu ? DL_CPU : DL_CUDA,
                              .device_id = mg_kernels_of(t)->ordinal,
                              .ndim = t->shape.ndim,
                              .code = type_codes[t->dtype],
                              .bits = (uint8_t)(8 * mg_dtype_size(t->dtype)),
                              .lanes = 1,
                              .shape = owner->view.shape.dim,
                              .strides = owner->view.stride};
    if (versioned)
        owner->versioned = (dl_versioned){1, 0, owner, release_export, is_copy ? DL_IS_COPIED : 0, tensor};
    else
        owner->unversioned = (dl_unversioned){tensor, owner, release_export};
    PyObject *capsule = PyCapsule_New(owner, names[versioned], release_if_unconsumed);
    if (!capsule)
        release_export(owner);
    return capsule;
}

/* Weights in an optimizer's bucket are exported as copies: the optimizer would miss a write to them, and ZeRO-3 frees
 * their memory. Gradients are copied too, because the next step reuses their memory. */
static PyObject *to_capsule(PyObject *self, PyObject *args) {
    int versioned;
    PyObject *copy;
    const mg_tensor *t = PyArg_ParseTuple(args, "pO", &versioned, &copy) ? mg_py_value_of(self) : NULL;
    if (!t)
        return NULL;
    const bool must_copy = t->storage->bucket || mg_is_alias(t);
    if (must_copy && copy == Py_False)
        return PyErr_Format(PyExc_BufferError,
                            "gradients, and the weights that an optimizer holds, are exported only as copies");
    const bool copies = must_copy || copy == Py_True;
    const mg_scope scope = mg_open_scope();
    PyObject *capsule = export_tensor(copies ? mg_copy_as(mg_detach(t), t->dtype) : mg_detach(t), versioned, copies);
    mg_close_scope(scope);
    return capsule;
}

static PyObject *device_of(PyObject *self, PyObject *Py_UNUSED(arg)) {
    const mg_tensor *t = mg_py_value_of(self);
    return t ? Py_BuildValue("ii", mg_device_of(t) == &mg_cpu ? DL_CPU : DL_CUDA, mg_kernels_of(t)->ordinal) : NULL;
}

/* ---- Import ---- */

typedef struct {
    mg_block block; /* must be first: the deleter casts its address to this struct */
    mg_device *device;
    void *managed;
    bool versioned;
} imported_tensor;

static void release_import(mg_block *block) {
    imported_tensor *owner = (imported_tensor *)block;
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback); /* the deleter may run Python */
    synchronize(owner->device);
    call_deleter(owner->managed, owner->versioned);
    PyErr_Restore(type, value, traceback);
    free(owner);
}

static mg_device *device_for(const dl_tensor *source) {
    if (source->device_type == DL_CPU || source->device_type == DL_PINNED)
        return &mg_cpu;
    if (source->device_type != DL_CUDA || !mg_cuda.kernels || source->device_id != mg_cuda.kernels->ordinal)
        return mg_fail(MG_EVALUE,
                       "from_dlpack: device %d of DLPack's type %d is neither the CPU nor this process's GPU",
                       source->device_id, source->device_type);
    return &mg_cuda;
}

static int dtype_for(const dl_tensor *source, mg_dtype *dtype) {
    for (*dtype = 0; *dtype <= MG_BOOL; ++*dtype)
        if (source->code == type_codes[*dtype] && source->bits == 8 * mg_dtype_size(*dtype) && source->lanes == 1)
            return ((uintptr_t)source->data + source->byte_offset) % (source->bits / 8) == 0
                       ? 0
                       : mg_refuse(MG_EVALUE, "from_dlpack: the elements are not aligned; megac.tensor copies them");
    return mg_refuse(MG_ETYPE,
                     "from_dlpack: these %d-bit elements are none of float32, bfloat16, float16, int64, "
                     "int32 and bool; megac.tensor converts them",
                     source->bits);
}

/* Describes the source as a strided view from its lowest address. Returns the number of elements that it spans. */
static int64_t view_for(const dl_tensor *source, mg_strided_view *view) {
    if (source->ndim < 0 || source->ndim > MG_MAX_DIMS)
        return mg_refuse(MG_EVALUE, "the array has %d axes, and a tensor at most %d", source->ndim, MG_MAX_DIMS);
    mg_shape shape = {source->ndim};
    for (int axis = 0; axis < shape.ndim; axis++)
        shape.dim[axis] = source->shape[axis];
    *view = mg_contiguous_view(shape);
    if (!source->strides || !mg_shape_numel(shape))
        return mg_shape_numel(shape);
    int64_t span = 1;
    for (int axis = 0; axis < shape.ndim; axis++) {
        const int64_t reach = (shape.dim[axis] - 1) * (view->stride[axis] = source->strides[axis]);
        view->first -= mg_min(reach, 0);
        span += mg_max(reach, -reach);
    }
    return span;
}

/* The capsule owns the memory until it is renamed, so an earlier failure frees nothing. */
static mg_tensor *import_tensor(PyObject *capsule) {
    const bool versioned = PyCapsule_IsValid(capsule, names[1]);
    if (!versioned && !PyCapsule_IsValid(capsule, names[0]))
        return mg_fail(MG_ETYPE, "from_dlpack: got %s, expected an unused DLPack capsule", Py_TYPE(capsule)->tp_name);
    void *managed = PyCapsule_GetPointer(capsule, names[versioned]);
    if (!managed)
        return NULL;
    const dl_versioned *header = versioned ? managed : NULL;
    if (header && header->major != 1)
        return mg_fail(MG_EVALUE, "from_dlpack: the capsule has version %u, expected 1", header->major);
    const dl_tensor *source = header ? &header->tensor : &((dl_unversioned *)managed)->tensor;
    mg_device *device = device_for(source);
    mg_dtype dtype;
    mg_strided_view view;
    const int64_t span =
        device && dtype_for(source, &dtype) == 0 && synchronize(device) == 0 ? view_for(source, &view) : -1;
    if (span <= 0)
        return span < 0 ? NULL : mg_empty(device, dtype, view.shape);
    imported_tensor *owner = mg_calloc(1, sizeof *owner);
    if (!owner)
        return NULL;
    char *lowest = source->data + source->byte_offset - view.first * mg_dtype_size(dtype);
    *owner = (imported_tensor){{lowest}, device, managed, versioned};
    const bool is_read_only = header && header->flags & DL_READ_ONLY;
    PyCapsule_SetName(capsule, used_names[versioned]);
    mg_tensor *memory = mg_from_blob(device, dtype, MG_SHAPE(span), &owner->block, release_import);
    mg_tensor *t = mg_mark_exported(memory) < 0 ? NULL : mg_read_view(memory, view);
    return t && is_read_only && t->storage->deleter ? mg_copy_as(t, dtype) : t;
}

static PyObject *from_capsule(PyObject *Py_UNUSED(type), PyObject *capsule) {
    return MG_TENSOR_RESULT(import_tensor(capsule));
}

PyMethodDef mg_dlpack_methods[] = {
    {"_to_capsule", to_capsule, METH_VARARGS, "_to_capsule(versioned, copy)."},
    {"__dlpack_device__", device_of, METH_NOARGS},
    {0},
};

PyMethodDef mg_dlpack_functions[] = {
    {"from_capsule", from_capsule, METH_O, "A tensor on a DLPack capsule's memory, or a copy if it cannot be shared."},
    {0},
};
