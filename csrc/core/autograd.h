/* Reverse-mode differentiation. Nodes run newest first, so gradients always add up in one order.
 * A node holds its inputs' nodes but not their values; what its backward pass reads, it saves. */
#pragma once
#include "aliases.h"

enum { MG_MAX_OP_INPUTS = 8, MG_MAX_SAVED = 12 };

typedef struct {
    mg_node *node; /* NULL if this input needs no gradient */
    int slot;
    mg_dtype dtype;
    mg_shape shape;
    mg_device *device;
    mg_tensor *buffer; /* see mg_grad_buffer */
} mg_edge;

typedef int mg_backward_fn(mg_node *node);

struct mg_node {
    int refs;
    const char *name;
    mg_backward_fn *backward; /* NULL for a leaf */
    int n_in, n_out;
    mg_edge *in;
    mg_tensor **grad; /* of each output, NULL where none has come. A leaf's stays, in fp32 */
    mg_tensor *saved[MG_MAX_SAVED];
    void *attrs;
    void (*drop_attrs)(void *attrs); /* optional; called once, when the node has run or dies */

    bool stale;            /* a leaf's gradient counts as zero, and the next one overwrites it */
    void *bucket;          /* the unit that holds a leaf's gradient */
    mg_tensor *grad_alias; /* the alias of a leaf's gradient that users get; ended before the gradient changes */

    uint64_t order, saved_version[MG_MAX_SAVED];
    const void *thread; /* in whose queue it is */
    bool running, released;
    mg_node *left, *right; /* in the queue */
    mg_node *next;         /* among the dead */
};

/* Whether this thread records. The setter returns the previous mode. */
bool mg_grad_enabled(void);
bool mg_set_grad_enabled(bool enabled);

/* ---- Forward ---- */

typedef struct {
    const char *name;
    mg_backward_fn *backward;
    mg_tensor *in[MG_MAX_OP_INPUTS], *saved[MG_MAX_SAVED]; /* NULL entries are skipped */
    mg_tensor *second_out;
    const void *attrs; /* copied into the node */
    size_t attr_bytes;
} mg_op;
#define MG_ATTRS(value) .attrs = &(value), .attr_bytes = sizeof(value)

/* Joins a fresh tensor to the graph, if any input needs a gradient. Returns `out`. */
mg_tensor *mg_record(mg_tensor *out, const mg_op *op);

/* The steps of mg_record, for ops with any number of inputs and outputs. */
bool mg_any_requires_grad(mg_tensor *const *in, int n_in);
mg_node *mg_new_node(const char *name, mg_backward_fn *backward, mg_tensor *const *in, int n_in, int n_out,
                     size_t attr_bytes);
void mg_attach(mg_tensor *out, mg_node *node, int slot);
void mg_release_node(mg_node *node);

/* Makes t a leaf, or takes it out of the graph. */
int mg_set_requires_grad(mg_tensor *t, bool requires_grad);
static inline mg_node *mg_leaf_of(const mg_tensor *t) { return t->node && !t->node->backward ? t->node : NULL; }
/* A leaf's gradient, zeroed if stale and made if missing. */
mg_tensor *mg_leaf_grad(mg_tensor *t);
/* The same for a user, who may write to it until the gradient next changes, and from then on keeps the old values. */
mg_tensor *mg_leaf_grad_alias(mg_tensor *t);

/* ---- Backward ---- */

static inline bool mg_needs_input_grad(const mg_node *node, int input) { return node->in[input].node != NULL; }
/* Adds to an input's gradient, if it wants one. `grad` has as many elements as the input. */
int mg_accumulate_grad(mg_node *node, int input, mg_tensor *grad);
/* An fp32 tensor for a kernel to add an input's gradient to: a leaf's own gradient, or else a new one that is sent on
 * when the node ends. A kernel that can overwrite passes `fresh`, and must do so if it comes back true. */
mg_tensor *mg_grad_buffer(mg_node *node, int input, bool *fresh);
/* Adds to the gradient of any tensor, within the running pass. Recomputation grafts its rerun on with this. */
int mg_accumulate_tensor_grad(mg_tensor *t, mg_tensor *grad);

/* Data parallelism follows every pass: it is told before each node, and at the end, with the pass's status. */
typedef struct {
    int (*before_node)(const mg_node *node);
    int (*after_backward)(int status);
} mg_backward_hooks;
extern mg_backward_hooks mg_hooks;

/* Runs the pass from t, whose gradient is `grad`, and frees the graph on the way. `poll` is called between nodes, and
 * ends the pass by returning -1. */
int mg_backward(mg_tensor *t, mg_tensor *grad, int (*poll)(void));
