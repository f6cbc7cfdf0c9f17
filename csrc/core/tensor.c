#include "tensor.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "autograd.h"

static const int64_t MAX_ELEMENTS = (int64_t)1 << 48; /* more than any memory, and its size in bytes cannot overflow */

static _Thread_local struct {
    mg_tensor **tensors;
    size_t count, capacity;
} scoped;

void (*mg_before_scope)(void);

mg_scope mg_open_scope(void) {
    if (mg_before_scope)
        mg_before_scope();
    return scoped.count;
}

void mg_close_scope(mg_scope scope) {
    while (scoped.count > scope)
        mg_release(scoped.tensors[--scoped.count]);
    if (!scoped.count) { /* so that a thread that exits leaks nothing */
        free(scoped.tensors);
        scoped.tensors = NULL;
        scoped.capacity = 0;
    }
}

mg_tensor *mg_scoped(mg_tensor *t) {
    if (t && scoped.count == scoped.capacity) {
        const size_t capacity = 2 * scoped.capacity + 64;
        mg_tensor **grown = realloc(scoped.tensors, capacity * sizeof(mg_tensor *));
        if (!grown) {
            mg_release(t);
            return mg_fail(MG_EMEMORY, "out of host memory");
        }
        scoped.tensors = grown;
        scoped.capacity = capacity;
    }
    if (t)
        scoped.tensors[scoped.count++] = t;
    return t;
}

mg_tensor *mg_retain(mg_tensor *t) {
    if (t)
        t->refs++;
    return t;
}

/* Call it when the storage loses its memory, or a tensor leaves it. The graph pool outlives its tensors. */
static void invalidate_graphs(mg_storage *storage) {
    if (storage->is_captured && storage->block && !storage->block->is_pooled)
        storage->device->graph_generation++;
}

static void release_storage(mg_storage *storage) {
    if (--storage->refs)
        return;
    invalidate_graphs(storage);
    if (storage->deleter)
        storage->deleter(storage->block);
    else if (storage->block)
        mg_deallocate(&storage->device->allocator, storage->block);
    mg_release(storage->amax);
    free(storage);
}

static void unlink_storage(mg_tensor *t) {
    if (t->is_saved && !--t->storage->saves)
        mg_hold(&t->storage->pre_export_copy, NULL);
    t->is_saved = false;
    release_storage(t->storage);
}

void mg_release(mg_tensor *t) {
    if (!t || --t->refs)
        return;
    unlink_storage(t);
    mg_release_node(t->node);
    mg_release(t->retained_grad);
    free(t);
}

void mg_hold(mg_tensor **holder, mg_tensor *t) {
    mg_tensor *old = *holder;
    *holder = mg_retain(t);
    mg_release(old);
}

static int check_size(mg_shape shape) {
    int64_t count = 1;
    for (int i = 0; i < shape.ndim; i++) {
        if (shape.dim[i] < 0)
            return mg_refuse(MG_EVALUE, "shape %s has a negative size", mg_shape_str(shape).text);
        if (__builtin_mul_overflow(count, mg_max(shape.dim[i], 1), &count) || count > MAX_ELEMENTS)
            return mg_refuse(MG_EMEMORY, "out of memory: shape %s has more than 2^48 elements",
                             mg_shape_str(shape).text);
    }
    return 0;
}

mg_tensor *mg_empty(mg_device *device, mg_dtype dtype, mg_shape shape) {
    if (check_size(shape) < 0)
        return NULL;
    if (!device->kernels)
        return mg_fail(MG_EDEVICE, "the %s device is not open", device->name);
    mg_tensor *t = mg_calloc(1, sizeof *t);
    mg_storage *storage = mg_calloc(1, sizeof *storage);
    const size_t bytes = (size_t)(mg_shape_numel(shape) * mg_dtype_size(dtype));
    mg_block *block = t && storage ? mg_allocate(&device->allocator, bytes) : NULL;
    if (!block) {
        free(t);
        free(storage);
        return NULL;
    }
    *storage = (mg_storage){.refs = 1, .device = device, .block = block, .elements = mg_shape_numel(shape)};
    *t = (mg_tensor){.refs = 1, .dtype = dtype, .shape = shape, .storage = storage};
    return mg_scoped(t);
}

mg_tensor *mg_from_blob(mg_device *device, mg_dtype dtype, mg_shape shape, mg_block *block,
                        void (*deleter)(mg_block *)) {
    mg_storage *storage = mg_calloc(1, sizeof *storage);
    if (!storage) {
        deleter(block);
        return NULL;
    }
    *storage = (mg_storage){.refs = 1, .device = device, .block = block, .deleter = deleter};
    mg_tensor *t = mg_flat_view(&(mg_tensor){.dtype = dtype, .storage = storage}, 0, shape);
    release_storage(storage);
    return t;
}

mg_tensor *mg_empty_like(const mg_tensor *t) { return t ? mg_empty(mg_device_of(t), t->dtype, t->shape) : NULL; }

mg_tensor *mg_flat_view(const mg_tensor *t, int64_t first, mg_shape shape) {
    mg_tensor *view = t && check_size(shape) == 0 ? mg_calloc(1, sizeof *view) : NULL;
    if (!view)
        return NULL;
    const int64_t offset = t->offset + first * mg_dtype_size(t->dtype);
    *view = (mg_tensor){.refs = 1, .dtype = t->dtype, .shape = shape, .storage = t->storage, .offset = offset};
    t->storage->refs++;
    return mg_scoped(view);
}

mg_tensor *mg_detach(const mg_tensor *t) { return t ? mg_flat_view(t, 0, t->shape) : NULL; }

void mg_set_storage(mg_tensor *t, const mg_tensor *source) {
    source->storage->refs++;
    invalidate_graphs(t->storage);
    unlink_storage(t);
    t->storage = source->storage;
    t->offset = source->offset;
}

void mg_free_storage(mg_tensor *t) {
    invalidate_graphs(t->storage);
    if (t->storage->block)
        mg_deallocate(&mg_device_of(t)->allocator, t->storage->block);
    t->storage->block = NULL;
}

int mg_alloc_storage(mg_tensor *t) {
    if (!t->storage->block)
        t->storage->block = mg_allocate(&mg_device_of(t)->allocator, mg_bytes(t));
    return t->storage->block ? 0 : -1;
}

mg_tensor *mg_to_device(mg_tensor *t, mg_device *device) {
    if (!t || mg_device_of(t) == device)
        return t;
    mg_tensor *copy = mg_empty(device, t->dtype, t->shape);
    if (!copy || !mg_bytes(t))
        return copy;
    const int status = device == &mg_cpu ? mg_kernels_of(t)->download(mg_data(copy), mg_data(t), mg_bytes(t))
                                         : device->kernels->upload(mg_data(copy), mg_data(t), mg_bytes(t));
    return status < 0 ? NULL : copy;
}

int64_t mg_shape_numel(mg_shape shape) {
    int64_t count = 1;
    for (int i = 0; i < shape.ndim; i++)
        count *= shape.dim[i];
    return count;
}

mg_shape mg_row_shape(const mg_tensor *t) {
    mg_shape shape = t->shape;
    shape.ndim -= shape.ndim > 0;
    return shape;
}

mg_shape mg_with_cols(const mg_tensor *t, int64_t cols) {
    mg_shape shape = mg_row_shape(t);
    shape.dim[shape.ndim++] = cols;
    return shape;
}

bool mg_same_shape(mg_shape a, mg_shape b) {
    bool same = a.ndim == b.ndim;
    for (int i = 0; same && i < a.ndim; i++)
        same = a.dim[i] == b.dim[i];
    return same;
}

mg_shape_text mg_shape_str(mg_shape shape) {
    mg_shape_text str = {"["};
    size_t at = 1;
    for (int i = 0; i < shape.ndim; i++)
        at += (size_t)snprintf(str.text + at, sizeof str.text - at, "%s%" PRId64, i ? ", " : "", shape.dim[i]);
    str.text[at] = ']';
    return str;
}

const char *mg_dtype_name(mg_dtype dtype) {
    static const char *const names[] = {"float32", "bfloat16", "float16",       "int64",
                                        "int32",   "bool",     "float8_e4m3fn", "float8_e5m2"};
    return names[dtype];
}

int mg_expect_float(const char *op, const char *what, const mg_tensor *t) {
    if (t && !mg_is_float(t->dtype))
        return mg_refuse(MG_ETYPE, "%s: %s is %s, expected a floating-point type", op, what, mg_dtype_name(t->dtype));
    return t ? 0 : -1;
}

int mg_expect(const char *op, const char *what, const mg_tensor *t, mg_shape shape, const mg_tensor *like) {
    if (!t || !like)
        return -1;
    if (!mg_same_shape(t->shape, shape))
        return mg_refuse(MG_EVALUE, "%s: %s has shape %s, expected %s", op, what, mg_shape_str(t->shape).text,
                         mg_shape_str(shape).text);
    if (t->dtype != like->dtype)
        return mg_refuse(MG_ETYPE, "%s: %s is %s, expected %s", op, what, mg_dtype_name(t->dtype),
                         mg_dtype_name(like->dtype));
    if (mg_device_of(t) != mg_device_of(like))
        return mg_refuse(MG_EVALUE, "%s: %s is on %s, expected %s", op, what, mg_device_of(t)->name,
                         mg_device_of(like)->name);
    return 0;
}
