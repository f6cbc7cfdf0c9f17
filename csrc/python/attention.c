/* Attention without its projections. */
#include "bindings.h"

static mg_tensor *attention_of(PyObject *qkv, PyObject *batch_object, mg_head_layout heads, float p, uint64_t site) {
    const mg_batch *batch = mg_py_batch(batch_object);
    if (!batch || mg_check_heads(heads) < 0)
        return NULL;
    return mg_attention(mg_py_tensor(qkv), heads, batch, mg_batch_noise(batch, p, site));
}

static PyObject *attention(PyObject *Py_UNUSED(module), PyObject *args, PyObject *kwargs) {
    PyObject *qkv, *batch;
    mg_head_layout heads = {0};
    float p = 0;
    unsigned long site = 0;
    if (!MG_PARSE("OO(iii)|fki", MG_NAMES("qkv", "batch", "heads", "p", "site", "first_head"), &qkv, &batch,
                  &heads.groups, &heads.heads_per_group, &heads.head_size, &p, &site, &heads.first_head))
        return NULL;
    return MG_TENSOR_RESULT(attention_of(qkv, batch, heads, p, site));
}

static mg_tensor *attention_over(mg_tensor *qkv, mg_head_layout heads, mg_tensor *cache, mg_tensor *runs) {
    if (mg_check_cache(qkv, heads, cache, runs) < 0)
        return NULL;
    return mg_attend_cache(qkv, heads, cache, runs, mg_to_device(runs, mg_device_of(qkv)));
}

static PyObject *attend_cache(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *qkv, *cache, *runs;
    mg_head_layout heads = {0};
    if (!PyArg_ParseTuple(args, "OOO(iii)", &qkv, &cache, &runs, &heads.groups, &heads.heads_per_group,
                          &heads.head_size))
        return NULL;
    return MG_TENSOR_RESULT(attention_over(mg_py_tensor(qkv), heads, mg_py_tensor(cache), mg_py_tensor(runs)));
}

PyMethodDef mg_attention_functions[] = {
    {"attention", MG_KEYWORDS(attention),
     "attention(qkv, batch, heads, p=0, site=0, first_head=0), with heads = (groups, heads_per_group, head_size). A "
     "row of qkv holds each group's queries, key and value."},
    {"attend_cache", attend_cache, METH_VARARGS,
     "attend_cache(qkv, cache, runs, heads): query t of qkv attends to the slots [runs[0, t], runs[1, t]) of a cache "
     "[slots, groups, 2, head_size]. `runs` is int32 on the host. There is no gradient."},
    {0},
};
