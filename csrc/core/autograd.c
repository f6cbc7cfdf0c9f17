#include "autograd.h"

#include <stdlib.h>
#include <string.h>

static _Thread_local bool grad_disabled;
static _Thread_local mg_node *queue; /* the running pass's nodes that have a gradient: a skew heap, newest on top */
static uint64_t nodes_made;
mg_backward_hooks mg_hooks;

bool mg_grad_enabled(void) { return !grad_disabled; }

bool mg_set_grad_enabled(bool enabled) {
    const bool was_enabled = !grad_disabled;
    grad_disabled = !enabled;
    return was_enabled;
}

bool mg_any_requires_grad(mg_tensor *const *in, int n_in) {
    for (int i = 0; i < n_in && !grad_disabled; i++)
        if (in[i] && in[i]->node)
            return true;
    return false;
}

static mg_edge edge_to(const mg_tensor *t) {
    return (mg_edge){.node = t->node, .slot = t->slot, .dtype = t->dtype, .shape = t->shape, .device = mg_device_of(t)};
}

mg_node *mg_new_node(const char *name, mg_backward_fn *backward, mg_tensor *const *in, int n_in, int n_out,
                     size_t attr_bytes) {
    const size_t edge_bytes = (size_t)n_in * sizeof(mg_edge), grad_bytes = (size_t)n_out * sizeof(mg_tensor *);
    mg_node *node = mg_calloc(1, sizeof *node + edge_bytes + grad_bytes + attr_bytes);
    if (!node)
        return NULL;
    *node = (mg_node){.refs = 1, .name = name, .backward = backward, .n_in = n_in, .n_out = n_out};
    node->order = ++nodes_made;
    node->in = (mg_edge *)(node + 1);
    node->grad = (mg_tensor **)(node->in + n_in);
    node->attrs = node->grad + n_out;
    for (int i = 0; i < n_in; i++) {
        if (in[i])
            node->in[i] = edge_to(in[i]);
        if (node->in[i].node)
            node->in[i].node->refs++;
    }
    return node;
}

void mg_attach(mg_tensor *out, mg_node *node, int slot) {
    node->refs++;
    mg_release_node(out->node);
    out->node = node;
    out->slot = slot;
}

static bool has_hooks(const mg_node *node) { return node->hooks && !node->hooks->is_empty(node->hooks); }

/* Releases everything that the node holds. The node itself stays while its outputs live, so that a second backward pass
 * through it is an error. */
static void release_contents(mg_node *node) {
    if (node->released)
        return;
    node->released = true;
    mg_hold(&node->grad_alias, NULL);
    for (int i = 0; i < node->n_out; i++)
        mg_hold(&node->grad[i], NULL);
    for (int i = 0; i < MG_MAX_SAVED; i++)
        mg_hold(&node->saved[i], NULL);
    if (node->drop_attrs)
        node->drop_attrs(node->attrs);
    if (node->hooks)
        node->hooks->drop(node->hooks);
    node->hooks = NULL;
    for (int i = 0; i < node->n_in; i++) {
        mg_hold(&node->in[i].buffer, NULL);
        mg_release_node(node->in[i].node);
        node->in[i].node = NULL;
    }
}

/* Nodes to free wait in a list, so that freeing a long chain does not recurse. */
void mg_release_node(mg_node *node) {
    static _Thread_local mg_node *to_free;
    static _Thread_local bool draining;
    if (!node || --node->refs)
        return;
    node->next = to_free;
    to_free = node;
    if (draining)
        return;
    for (draining = true; (node = to_free);) {
        to_free = node->next;
        release_contents(node);
        free(node);
    }
    draining = false;
}

mg_tensor *mg_record(mg_tensor *out, const mg_op *op) {
    if (!out || !mg_any_requires_grad(op->in, MG_MAX_OP_INPUTS))
        return out;
    mg_node *node = mg_new_node(op->name, op->backward, op->in, MG_MAX_OP_INPUTS, 2, op->attr_bytes);
    if (!node)
        return NULL;
    if (op->attr_bytes)
        memcpy(node->attrs, op->attrs, op->attr_bytes);
    mg_attach(out, node, 0);
    if (op->second_out)
        mg_attach(op->second_out, node, 1);
    for (int i = 0; out && i < MG_MAX_SAVED; i++) {
        if (!op->saved[i])
            continue;
        node->saved[i] = mg_retain(mg_save(op->saved[i], &node->saved_version[i]));
        if (!node->saved[i])
            out = NULL;
    }
    mg_release_node(node);
    return out;
}

int mg_set_requires_grad(mg_tensor *t, bool requires_grad) {
    if (requires_grad == (t->node != NULL))
        return 0;
    if (!requires_grad) {
        if (!mg_leaf_of(t))
            return mg_refuse(MG_ESTATE, "requires_grad can be cleared only on a leaf; use detach()");
        mg_release_node(t->node);
        t->node = NULL;
        return 0;
    }
    if (mg_expect_float("requires_grad", "the tensor", t) < 0)
        return -1;
    t->node = mg_new_node("leaf", NULL, NULL, 0, 1, 0);
    t->slot = 0;
    return t->node ? 0 : -1;
}

/* Prepares *grad to be accumulated into, or with `fresh`, to be overwritten if it holds nothing yet. */
static mg_tensor *prepare_grad(mg_tensor **grad, bool *stale, const mg_edge *edge, bool *fresh) {
    if (!*grad) {
        *grad = mg_retain(mg_empty(edge->device, MG_F32, edge->shape));
        *stale = true;
    }
    if (fresh)
        *fresh = *stale;
    else if (*stale && mg_fill(*grad, 0) < 0)
        return NULL;
    *stale = false;
    return *grad;
}

static mg_tensor *prepare_leaf_grad(const mg_edge *edge, bool *fresh) {
    mg_node *leaf = edge->node;
    return mg_release_alias(&leaf->grad_alias) < 0 ? NULL : prepare_grad(&leaf->grad[0], &leaf->stale, edge, fresh);
}

mg_tensor *mg_leaf_grad(mg_tensor *t) {
    const mg_edge edge = edge_to(t);
    return t->node->grad[0] && !t->node->stale ? t->node->grad[0] : prepare_leaf_grad(&edge, NULL);
}

mg_tensor *mg_leaf_grad_alias(mg_tensor *t) {
    mg_tensor *grad = mg_leaf_grad(t);
    if (grad && !t->node->grad_alias)
        t->node->grad_alias = mg_retain(mg_new_alias(grad));
    return grad ? mg_detach(t->node->grad_alias) : NULL;
}

mg_tensor *mg_grad_buffer(mg_node *node, int input, bool *fresh) {
    mg_edge *edge = &node->in[input];
    const mg_node *leaf = edge->node && !edge->node->backward ? edge->node : NULL;
    if (leaf && !has_hooks(leaf) && (!leaf->grad[0] || leaf->grad[0]->dtype == MG_F32))
        return prepare_leaf_grad(edge, fresh);
    bool stale = false;
    return prepare_grad(&edge->buffer, &stale, edge, fresh);
}

static mg_node *merge_heaps(mg_node *a, mg_node *b) {
    mg_node *top = NULL, **link = &top;
    while (a && b) {
        mg_node *newer = a->order > b->order ? a : b;
        b = newer == a ? b : a;
        a = newer->right;
        newer->right = newer->left;
        *link = newer;
        link = &newer->left;
    }
    *link = a ? a : b;
    return top;
}

static void enqueue(mg_node *node) {
    if (node->thread)
        return;
    node->thread = &queue;
    node->refs++;
    queue = merge_heaps(queue, node);
}

static int add_to_leaf(const mg_edge *edge, mg_tensor *grad) {
    bool fresh = false;
    mg_tensor *leaf_grad = grad ? prepare_leaf_grad(edge, &fresh) : NULL;
    return fresh ? mg_copy_into(leaf_grad, grad) : mg_add_into(leaf_grad, grad);
}

static int add_to_node(mg_node *node, int slot, mg_dtype dtype, mg_tensor *grad) {
    mg_tensor **sum = &node->grad[slot], *total = *sum ? mg_writable(*sum) : mg_as_dtype(grad, dtype);
    if (!total || (*sum && mg_add_into(total, grad) < 0))
        return -1;
    mg_hold(sum, total);
    enqueue(node);
    return 0;
}

static int collector_backward(mg_node *node) {
    const mg_grad_hooks *hooks = node->in[0].node->hooks;
    return add_to_leaf(&node->in[0], hooks->run(hooks, 0, node->grad[0]));
}

static void unlink_collector(void *leaf) { (*(mg_node **)leaf)->collector = NULL; }

/* A leaf's hooks see its whole gradient of one backward pass. So that is summed in a node which runs after all others.
 */
static int add_to_collector(const mg_edge *edge, mg_tensor *grad) {
    mg_node *leaf = edge->node, *node = leaf->collector;
    if (node && node->running)
        return mg_refuse(MG_ESTATE, "a leaf's gradient hook cannot run a backward pass that reaches this leaf");
    if (node)
        return add_to_node(node, 0, MG_F32, grad);
    if (!(node = mg_new_node("hook", collector_backward, (mg_tensor *[]){NULL}, 1, 1, sizeof(mg_node *))))
        return -1;
    node->in[0] = (mg_edge){leaf, 0, edge->dtype, edge->shape, edge->device};
    leaf->refs++;
    leaf->collector = node;
    *(mg_node **)node->attrs = leaf;
    node->drop_attrs = unlink_collector;
    node->order = 0;
    const int status = add_to_node(node, 0, MG_F32, grad);
    mg_release_node(node);
    return status;
}

static int accumulate_into_edge(const mg_edge *edge, mg_tensor *grad) {
    mg_node *node = edge->node;
    if (!grad || !node)
        return grad ? 0 : -1;
    if (node->released || node->running || (node->thread && node->thread != &queue))
        return mg_refuse(MG_ESTATE, "backward has already run through this %s, which freed it; run forward again",
                         node->name);
    if (!(grad = mg_to_device(mg_flat_view(grad, 0, edge->shape), edge->device)))
        return -1;
    if (node->backward)
        return add_to_node(node, edge->slot, edge->dtype, grad);
    return has_hooks(node) ? add_to_collector(edge, grad) : add_to_leaf(edge, grad);
}

int mg_accumulate_grad(mg_node *node, int input, mg_tensor *grad) {
    return accumulate_into_edge(&node->in[input], grad);
}

static int identity_backward(mg_node *node) { return mg_accumulate_grad(node, 0, node->grad[0]); }

/* A bucket allocates its gradient buffer in the hook before a node that has one of its leaves as an input. So a
 * gradient for such a leaf must pass through a node. */
static mg_tensor *identity_of(mg_tensor *leaf) {
    const bool was_enabled = mg_set_grad_enabled(true);
    mg_tensor *t = mg_record(mg_detach(leaf), &(mg_op){"parameter", identity_backward, {leaf}});
    mg_set_grad_enabled(was_enabled);
    return t;
}

int mg_accumulate_tensor_grad(mg_tensor *t, mg_tensor *grad) {
    if (t && t->node && t->node->bucket)
        t = identity_of(t);
    if (!t || !grad)
        return -1;
    if (!mg_same_shape(t->shape, grad->shape))
        return mg_refuse(MG_EVALUE, "backward: the gradient has shape %s, expected %s", mg_shape_str(grad->shape).text,
                         mg_shape_str(t->shape).text);
    const mg_edge edge = edge_to(t);
    return accumulate_into_edge(&edge, grad);
}

static int run_grad_hooks(mg_node *node) {
    const mg_scope scope = mg_open_scope();
    int status = 0;
    for (int slot = 0; status == 0 && slot < node->n_out; slot++) {
        if (!node->grad[slot])
            continue;
        mg_hold(&node->grad[slot], node->hooks->run(node->hooks, slot, node->grad[slot]));
        status = node->grad[slot] ? 0 : -1;
    }
    mg_close_scope(scope);
    return status;
}

static int run_node(mg_node *node) {
    if ((has_hooks(node) && run_grad_hooks(node) < 0) || (mg_hooks.before_node && mg_hooks.before_node(node) < 0))
        return -1;
    for (int i = 0; i < MG_MAX_SAVED; i++)
        if (node->saved[i] && mg_check_saved(node->name, node->saved[i], node->saved_version[i]) < 0)
            return -1;
    const mg_scope scope = mg_open_scope();
    int status = node->backward(node);
    for (int i = 0; status == 0 && i < node->n_in; i++)
        if (node->in[i].buffer)
            status = mg_accumulate_grad(node, i, node->in[i].buffer);
    mg_close_scope(scope);
    return status;
}

int mg_backward(mg_tensor *t, mg_tensor *grad, int (*poll)(void)) {
    if (t && !t->node)
        return mg_refuse(MG_ESTATE, "backward: the tensor depends on nothing that requires a gradient");
    mg_node *outer_queue = queue; /* a user's Function may run a pass of its own */
    queue = NULL;
    const bool was_enabled = mg_set_grad_enabled(false);
    int status = mg_accumulate_tensor_grad(t, grad);
    while (queue) {
        mg_node *node = queue;
        queue = merge_heaps(node->left, node->right);
        node->running = true;
        if (status == 0)
            status = run_node(node) < 0 ? -1 : poll();
        release_contents(node);
        mg_release_node(node);
    }
    if (mg_hooks.after_backward)
        status = mg_hooks.after_backward(status);
    mg_set_grad_enabled(was_enabled);
    queue = outer_queue;
    return status;
}
