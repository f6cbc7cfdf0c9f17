/* The bindings of the router's ops. */
#include "bindings.h"

#include "csrc/ops/router.h"

static mg_tensor *logits_of(PyObject *x, PyObject *weight, PyObject *bias_object) {
    mg_tensor *bias;
    return mg_py_optional(bias_object, &bias) < 0 ? NULL
                                                  : mg_router_logits(mg_py_tensor(x), mg_py_tensor(weight), bias);
}

static PyObject *router_logits(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *x, *weight, *bias = Py_None;
    return PyArg_ParseTuple(args, "OO|O", &x, &weight, &bias) ? MG_TENSOR_RESULT(logits_of(x, weight, bias)) : NULL;
}

static PyObject *tuple_of(mg_tensor *const *tensors, int count) {
    PyObject *tuple = PyTuple_New(count);
    for (int i = 0; tuple && i < count; i++) {
        PyObject *item = mg_py_wrap(tensors[i]);
        if (item)
            PyTuple_SET_ITEM(tuple, i, item);
        else
            Py_CLEAR(tuple);
    }
    return tuple;
}

static PyObject *route(PyObject *Py_UNUSED(module), PyObject *args, PyObject *kwargs) {
    PyObject *logits, *bias_object = Py_None;
    mg_routing r = {.groups = 1, .group_topk = 1, .group_score_topk = 1, .scale = 1};
    int normalize = true, by_position = false;
    if (!MG_PARSE("OIi|$pfOiiilp",
                  MG_NAMES("logits", "score", "topk", "normalize", "scale", "bias", "groups", "group_topk",
                           "group_score_topk", "capacity", "drops_by_position"),
                  &logits, &r.score, &r.topk, &normalize, &r.scale, &bias_object, &r.groups, &r.group_topk,
                  &r.group_score_topk, &r.capacity, &by_position))
        return NULL;
    r.normalize = normalize;
    r.drops_by_position = by_position;
    const mg_scope scope = mg_open_scope();
    mg_tensor *bias, *out[2] = {0};
    if (mg_py_optional(bias_object, &bias) == 0)
        out[0] = mg_route(mg_py_tensor(logits), bias, r, &out[1]);
    PyObject *result = tuple_of(out, 2);
    mg_close_scope(scope);
    return result;
}

static PyObject *balance_terms(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *logits, *batch;
    unsigned score;
    int topk;
    if (!PyArg_ParseTuple(args, "OOIi", &logits, &batch, &score, &topk))
        return NULL;
    const mg_scope scope = mg_open_scope();
    mg_balance_terms terms;
    PyObject *result = mg_balance(mg_py_tensor(logits), mg_py_batch(batch), score, topk, &terms) < 0
                           ? mg_py_raise()
                           : tuple_of((mg_tensor *[]){terms.sums, terms.counts, terms.lse}, 3);
    mg_close_scope(scope);
    return result;
}

static PyObject *add_expert_load(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *counts, *ids;
    if (!PyArg_ParseTuple(args, "OO", &counts, &ids))
        return NULL;
    return MG_NONE_RESULT(mg_add_expert_load(mg_py_tensor(counts), mg_py_tensor(ids)));
}

static PyObject *token_noise(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *batch_object;
    unsigned long site;
    long cols;
    int normal;
    float shift, scale;
    if (!PyArg_ParseTuple(args, "Oklpff", &batch_object, &site, &cols, &normal, &shift, &scale))
        return NULL;
    const mg_batch *batch = mg_py_batch(batch_object);
    if (!batch)
        return mg_py_raise();
    mg_dropout_state keys = mg_batch_dropout(batch, 0, site);
    keys.coords = batch->shard_coords ? batch->shard_coords : batch->coords;
    return MG_TENSOR_RESULT(mg_token_noise(keys, cols, normal, shift, scale));
}

PyMethodDef mg_router_functions[] = {
    {"router_logits", router_logits, METH_VARARGS, "router_logits(x, weight, bias=None): x W^T + b, in fp32."},
    {"route", MG_KEYWORDS(route),
     "route(logits, score, topk, *, normalize=True, scale=1, bias=None, groups=1, group_topk=1, group_score_topk=1, "
     "capacity=0, drops_by_position=False): the fp32 weights and int32 ids of each token's experts, [tokens, topk]."},
    {"balance_terms", balance_terms, METH_VARARGS,
     "balance_terms(logits, batch, score, topk): each sample's sums of probabilities and top-k counts, "
     "[samples, experts], and each token's log-sum-exp."},
    {"add_expert_load", add_expert_load, METH_VARARGS,
     "add_expert_load(counts, ids): adds each expert's tokens to counts, and the dropped ones to its last element."},
    {"token_noise", token_noise, METH_VARARGS,
     "token_noise(batch, site, cols, normal, shift, scale): fp32 random numbers, a row for each of this rank's "
     "tokens."},
    {0},
};
