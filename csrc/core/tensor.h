/* Tensors: contiguous, reference-counted views of a storage.
 *
 * Every function that returns a tensor leaves it in the thread's open scope, which releases it on closing; a caller
 * that needs it longer retains it. A function that is given a NULL tensor returns NULL and leaves the error as it is.
 * So an op can chain calls, check once, and needs no cleanup. The core is not thread-safe: the bindings call it under
 * the GIL. */
#pragma once
#include "device.h"

typedef struct {
    int ndim;
    int64_t dim[MG_MAX_DIMS];
} mg_shape;
#define MG_SHAPE(...) ((mg_shape){sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t), {__VA_ARGS__}})
#define MG_SCALAR_SHAPE ((mg_shape){0})

typedef struct {
    int refs;
    mg_device *device;
    mg_block *block;  /* NULL while ZeRO-3 has freed the memory */
    void *bucket;     /* the optimizer's bucket, if this storage holds its weights */
    uint64_t version; /* counts users' in-place writes, so that backward can detect a changed saved tensor */
    void (*deleter)(mg_block *block); /* set if the memory does not come from the allocator */
    bool is_captured;                 /* its address was taken during the capture of a CUDA graph */
    struct mg_tensor *amax;           /* of the values as first written, if their kernel found it for an FP8 cast */

    /* See aliases.h. */
    int64_t elements;
    int saves;                         /* how many of its tensors are saved for a backward pass */
    bool is_exported;                  /* another library has, or once had, its address (DLPack) */
    struct mg_tensor *pre_export_copy; /* the values at the time of export, for the saved tensors */
} mg_storage;

typedef struct mg_node mg_node;
typedef struct mg_tensor {
    int refs;
    mg_dtype dtype;
    mg_shape shape;
    mg_storage *storage;
    int64_t offset;                  /* in bytes */
    mg_node *node;                   /* the op that made it, or its leaf node; NULL if it needs no gradient */
    int slot;                        /* which of the node's outputs it is */
    bool is_saved;                   /* it counts among its storage's `saves` */
    struct mg_tensor *retained_grad; /* what `retain_grad` has kept, for a tensor that is not a leaf */
} mg_tensor;

typedef size_t mg_scope;
/* Unless NULL, mg_open_scope calls it first. Other threads wait in it while one captures a CUDA graph. */
extern void (*mg_before_scope)(void);
mg_scope mg_open_scope(void);
void mg_close_scope(mg_scope scope);
/* Transfers one reference to the open scope. */
mg_tensor *mg_scoped(mg_tensor *t);
/* Both accept NULL. */
mg_tensor *mg_retain(mg_tensor *t);
void mg_release(mg_tensor *t);
/* Retains t in *holder, and releases the tensor that was there. */
void mg_hold(mg_tensor **holder, mg_tensor *t);

mg_tensor *mg_empty(mg_device *device, mg_dtype dtype, mg_shape shape);
/* Wraps another library's memory. `deleter` is called when nothing uses it any more, and also if this call fails. */
mg_tensor *mg_from_blob(mg_device *device, mg_dtype dtype, mg_shape shape, mg_block *block,
                        void (*deleter)(mg_block *));
mg_tensor *mg_empty_like(const mg_tensor *t);
/* A view of t's elements from number `first` on. It shares t's storage, and is outside the autograd graph. */
mg_tensor *mg_flat_view(const mg_tensor *t, int64_t first, mg_shape shape);
mg_tensor *mg_detach(const mg_tensor *t);
/* Makes t use the memory of `source` from now on. t keeps its autograd node. */
void mg_set_storage(mg_tensor *t, const mg_tensor *source);
/* Free and reallocate the memory of a tensor that covers its storage. Its views get the new memory too. */
void mg_free_storage(mg_tensor *t);
int mg_alloc_storage(mg_tensor *t);
static inline bool mg_has_memory(const mg_tensor *t) { return t->storage->block != NULL; }
/* Returns t if it is on the device already, else a copy outside the autograd graph. */
mg_tensor *mg_to_device(mg_tensor *t, mg_device *device);

static inline mg_device *mg_device_of(const mg_tensor *t) { return t->storage->device; }
static inline const mg_kernels *mg_kernels_of(const mg_tensor *t) { return t->storage->device->kernels; }
static inline void *mg_data(const mg_tensor *t) {
    if (t && mg_device_of(t)->allocator.is_capturing)
        t->storage->is_captured = true;
    return t ? t->storage->block->data + t->offset : NULL;
}
static inline void *mg_data_at(const mg_tensor *t, int64_t element) {
    return (char *)mg_data(t) + element * mg_dtype_size(t->dtype);
}
/* Whether t is the only reference to its memory, so that the caller may overwrite it. */
static inline bool mg_is_unique(const mg_tensor *t) {
    return t->refs == 1 && t->storage->refs == 1 && !t->storage->deleter && !t->storage->is_exported;
}

int64_t mg_shape_numel(mg_shape shape);
static inline int64_t mg_numel(const mg_tensor *t) { return mg_shape_numel(t->shape); }
static inline size_t mg_bytes(const mg_tensor *t) { return (size_t)(mg_numel(t) * mg_dtype_size(t->dtype)); }
/* A tensor seen as a matrix: the columns are its last axis, and the rows all the others. */
static inline int64_t mg_cols(const mg_tensor *t) { return t->shape.ndim ? t->shape.dim[t->shape.ndim - 1] : 1; }
mg_shape mg_row_shape(const mg_tensor *t);
static inline int64_t mg_rows(const mg_tensor *t) { return mg_shape_numel(mg_row_shape(t)); }
/* Returns t's shape with the last axis replaced. */
mg_shape mg_with_cols(const mg_tensor *t, int64_t cols);
bool mg_same_shape(mg_shape a, mg_shape b);

/* For messages: mg_shape_str(shape).text is valid to the end of the expression. */
typedef struct {
    char text[24 * MG_MAX_DIMS];
} mg_shape_text;
mg_shape_text mg_shape_str(mg_shape shape);
const char *mg_dtype_name(mg_dtype dtype);

/* Checks for ops, whose messages name `op` and `what`. Both return -1 for a NULL tensor. */
int mg_expect_float(const char *op, const char *what, const mg_tensor *t);
/* Checks that t has this shape, and the dtype and device of `like`. */
int mg_expect(const char *op, const char *what, const mg_tensor *t, mg_shape shape, const mg_tensor *like);
