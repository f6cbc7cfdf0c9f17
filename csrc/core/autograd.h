/* Reverse-mode autograd. Nodes run newest first, so gradients are always summed in the same order. A node holds its
 * inputs' nodes but not their values, so an op saves the tensors that its backward pass reads. */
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

/* A user's hooks on the gradients of a node's outputs. `run` returns the gradient to go on with. */
typedef struct mg_grad_hooks {
    bool (*is_empty)(const struct mg_grad_hooks *self);
    mg_tensor *(*run)(const struct mg_grad_hooks *self, int slot, mg_tensor *grad);
    void (*drop)(struct mg_grad_hooks *self);
} mg_grad_hooks;

struct mg_node {
    int refs;
    const char *name;
    mg_backward_fn *backward; /* NULL for a leaf */
    int n_in, n_out;
    mg_edge *in;
    mg_tensor *
        *grad; /* one for each output, NULL until a gradient arrives. A leaf's is fp32, unless its bucket's are bf16 */
    mg_tensor *saved[MG_MAX_SAVED];
    void *attrs;
    void (*drop_attrs)(void *attrs); /* optional; called once, when the node has run or is freed */

    bool stale;            /* a leaf's gradient counts as zero, and the next one overwrites it */
    void *bucket;          /* the optimizer's bucket that holds a leaf's gradient */
    mg_tensor *grad_alias; /* what users get as `.grad`; released before the gradient changes */

    mg_grad_hooks *hooks; /* may be NULL */
    mg_node *collector;   /* of a leaf with hooks: the queued node that sums this pass's gradient for them */
    bool has_fused_input; /* output 1 stands for the lazy sum that the op took, but gets only part of its gradient */

    uint64_t order, saved_version[MG_MAX_SAVED];
    const void *thread; /* identifies the thread whose backward pass has queued the node */
    bool running, released;
    mg_node *left, *right; /* children in the queue's heap */
    mg_node *next;         /* in the list of nodes to free */
};

/* This thread's grad mode. The setter returns the previous mode. */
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

/* Adds the op that made `out` to the autograd graph, if any input requires a gradient. Returns `out`. */
mg_tensor *mg_record(mg_tensor *out, const mg_op *op);

/* The steps of mg_record, for ops with any number of inputs and outputs. */
bool mg_any_requires_grad(mg_tensor *const *in, int n_in);
mg_node *mg_new_node(const char *name, mg_backward_fn *backward, mg_tensor *const *in, int n_in, int n_out,
                     size_t attr_bytes);
void mg_attach(mg_tensor *out, mg_node *node, int slot);
void mg_release_node(mg_node *node);

/* Makes t a leaf, or takes a leaf out of the graph. */
int mg_set_requires_grad(mg_tensor *t, bool requires_grad);
static inline mg_node *mg_leaf_of(const mg_tensor *t) { return t->node && !t->node->backward ? t->node : NULL; }
/* Returns a leaf's gradient, after zeroing it if it is stale or missing. */
mg_tensor *mg_leaf_grad(mg_tensor *t);
/* The same for `.grad`. Users' writes reach the gradient until it next changes; after that the alias is a copy of the
 * old values. */
mg_tensor *mg_leaf_grad_alias(mg_tensor *t);

/* ---- Backward ---- */

static inline bool mg_needs_input_grad(const mg_node *node, int input) { return node->in[input].node != NULL; }
/* Adds to an input's gradient, if the input needs one. `grad` has as many elements as the input. */
int mg_accumulate_grad(mg_node *node, int input, mg_tensor *grad);
/* Returns an fp32 tensor into which a kernel accumulates an input's gradient: a leaf's own gradient if that is fp32
 * and has no hooks, or else a new buffer that is passed to mg_accumulate_grad when the node has run. A kernel that can
 * also overwrite passes `fresh`, and must overwrite if that is set to true. */
mg_tensor *mg_grad_buffer(mg_node *node, int input, bool *fresh);
/* Adds to the gradient of any tensor, within the running backward pass. Activation recomputation uses this to continue
 * the pass through the graph that it has rebuilt. */
int mg_accumulate_tensor_grad(mg_tensor *t, mg_tensor *grad);

/* The hooks by which data parallelism overlaps its collectives with every backward pass. The second gets the pass's
 * status, and returns the final one. */
typedef struct {
    int (*before_node)(const mg_node *node);
    int (*after_backward)(int status);
} mg_backward_hooks;
extern mg_backward_hooks mg_hooks;

/* Runs the backward pass from t, whose gradient is `grad`, and frees the graph as it goes. `poll` is called between
 * nodes, and aborts the pass by returning -1. */
int mg_backward(mg_tensor *t, mg_tensor *grad, int (*poll)(void));
