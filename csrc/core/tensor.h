/* Tensors: contiguous, reference-counted windows on a storage.
 *
 * Every function that returns a tensor leaves it in the thread's open scope, which releases it on closing; whoever
 * wants it longer retains it. Functions pass a NULL tensor on, with the error that caused it. So an op can chain
 * calls, test once, and needs no clean-up. The core is not thread-safe: the bindings call it under the GIL. */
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
    mg_block *block;  /* NULL while ZeRO-3 has given the memory up */
    void *bucket;     /* the unit whose weights these are */
    uint64_t version; /* counts writes by users, so that backward can refuse a saved tensor that has changed */
    void (*deleter)(mg_block *block); /* set if the memory is not the allocator's */

    /* See aliases.h. */
    int64_t elements;
    int saves;                         /* how many of its tensors are saved for a backward pass */
    bool is_exported;                  /* another library has, or once had, its address */
    struct mg_tensor *pre_export_copy; /* the values that were saved by then */
} mg_storage;

typedef struct mg_node mg_node;
typedef struct mg_tensor {
    int refs;
    mg_dtype dtype;
    mg_shape shape;
    mg_storage *storage;
    int64_t offset; /* in bytes */
    mg_node *node;  /* what made it, or its leaf; NULL if it needs no gradient */
    int slot;       /* which of the node's outputs it is */
    bool is_saved;  /* it counts among its storage's `saves` */
} mg_tensor;

typedef size_t mg_scope;
mg_scope mg_open_scope(void);
void mg_close_scope(mg_scope scope);
/* Hands one reference over to the open scope. */
mg_tensor *mg_scoped(mg_tensor *t);
/* Both accept NULL. */
mg_tensor *mg_retain(mg_tensor *t);
void mg_release(mg_tensor *t);
/* Retains t in *holder, and releases what was there. */
void mg_hold(mg_tensor **holder, mg_tensor *t);

mg_tensor *mg_empty(mg_device *device, mg_dtype dtype, mg_shape shape);
/* A tensor on another library's memory. `deleter` is called when nothing uses it any more, after a failure too. */
mg_tensor *mg_from_blob(mg_device *device, mg_dtype dtype, mg_shape shape, mg_block *block,
                        void (*deleter)(mg_block *));
mg_tensor *mg_empty_like(const mg_tensor *t);
/* The elements of t from number `first` on, in its storage and outside the graph. */
mg_tensor *mg_flat_view(const mg_tensor *t, int64_t first, mg_shape shape);
mg_tensor *mg_detach(const mg_tensor *t);
/* Makes t, with its place in the graph, use the memory of `home` from now on. */
void mg_set_storage(mg_tensor *t, const mg_tensor *home);
/* Frees, and allocates anew, the memory of a tensor that covers its storage. Its windows follow. */
void mg_free_storage(mg_tensor *t);
int mg_alloc_storage(mg_tensor *t);
static inline bool mg_has_memory(const mg_tensor *t) { return t->storage->block != NULL; }
/* t if it is there already, else a copy outside the graph. */
mg_tensor *mg_to_device(mg_tensor *t, mg_device *device);

static inline mg_device *mg_device_of(const mg_tensor *t) { return t->storage->device; }
static inline const mg_kernels *mg_kernels_of(const mg_tensor *t) { return t->storage->device->kernels; }
static inline void *mg_data(const mg_tensor *t) { return t ? t->storage->block->data + t->offset : NULL; }
static inline void *mg_data_at(const mg_tensor *t, int64_t element) {
    return (char *)mg_data(t) + element * mg_dtype_size(t->dtype);
}
/* Nothing else can see its memory, so its holder may overwrite it. */
static inline bool mg_is_unique(const mg_tensor *t) {
    return t->refs == 1 && t->storage->refs == 1 && !t->storage->deleter && !t->storage->is_exported;
}

int64_t mg_shape_numel(mg_shape shape);
static inline int64_t mg_numel(const mg_tensor *t) { return mg_shape_numel(t->shape); }
static inline size_t mg_bytes(const mg_tensor *t) { return (size_t)(mg_numel(t) * mg_dtype_size(t->dtype)); }
/* A tensor as a matrix: its last axis, and all the others. */
static inline int64_t mg_cols(const mg_tensor *t) { return t->shape.ndim ? t->shape.dim[t->shape.ndim - 1] : 1; }
mg_shape mg_row_shape(const mg_tensor *t);
static inline int64_t mg_rows(const mg_tensor *t) { return mg_shape_numel(mg_row_shape(t)); }
/* t's shape with another last axis. */
mg_shape mg_with_cols(const mg_tensor *t, int64_t cols);
bool mg_same_shape(mg_shape a, mg_shape b);

/* For messages: mg_shape_str(shape).text lives to the end of the expression. */
typedef struct {
    char text[24 * MG_MAX_DIMS];
} mg_shape_text;
mg_shape_text mg_shape_str(mg_shape shape);
const char *mg_dtype_name(mg_dtype dtype);

/* Checks for ops, whose messages name `op` and `what`. Both return -1 for a NULL tensor. */
int mg_expect_float(const char *op, const char *what, const mg_tensor *t);
/* t has this shape, and the dtype and device of `like`. */
int mg_expect(const char *op, const char *what, const mg_tensor *t, mg_shape shape, const mg_tensor *like);
