/* Attention without its projections, and what the default device says of a layer's shape. */
#include "rotary.h"

static mg_tensor *attention_of(PyObject *qkv, PyObject *batch_object, mg_head_layout heads, float p, uint64_t site,
                               rotary_object *rotary, bool legacy_mask) {
    const mg_batch *batch = mg_py_batch(batch_object);
    if (!batch || mg_check_heads(heads) < 0)
        return NULL;
    mg_dropout_state dropout = mg_batch_dropout(batch, p, site);
    dropout.legacy_mask = legacy_mask;
    return mg_rotary_attention(mg_py_tensor(qkv), heads, rotary ? &rotary->rotary : NULL, batch, dropout);
}

static PyObject *attention(PyObject *Py_UNUSED(module), PyObject *args, PyObject *kwargs) {
    PyObject *qkv, *batch;
    rotary_object *rotary = NULL;
    mg_head_layout heads = {0};
    float p = 0;
    unsigned long site = 0;
    int legacy_mask = 0;
    if (!MG_PARSE("OO(iii)|fki$O!p",
                  MG_NAMES("qkv", "batch", "heads", "p", "site", "first_head", "rotary", "legacy_mask"), &qkv, &batch,
                  &heads.groups, &heads.heads_per_group, &heads.head_size, &p, &site, &heads.first_head,
                  mg_py->types[MG_ROTARY_TYPE], &rotary, &legacy_mask))
        return NULL;
    return MG_TENSOR_RESULT(attention_of(qkv, batch, heads, p, site, rotary, legacy_mask));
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

static PyObject *why_slow_attention(PyObject *Py_UNUSED(module), PyObject *args) {
    const mg_kernels *kernels = mg_default_device->kernels;
    mg_dtype dtype = MG_F32;
    int head_size;
    if (!PyArg_ParseTuple(args, "O&i", mg_py_dtype, &dtype, &head_size))
        return NULL;
    return Py_BuildValue("z", kernels->why_slow_attention ? kernels->why_slow_attention(dtype, head_size) : NULL);
}

static PyObject *why_slow_scan(PyObject *Py_UNUSED(module), PyObject *args) {
    const mg_kernels *kernels = mg_default_device->kernels;
    mg_dtype dtype = MG_F32;
    int head_size, state_size;
    if (!PyArg_ParseTuple(args, "O&ii", mg_py_dtype, &dtype, &head_size, &state_size))
        return NULL;
    return Py_BuildValue("z", kernels->why_slow_scan ? kernels->why_slow_scan(dtype, head_size, state_size) : NULL);
}

PyMethodDef mg_attention_functions[] = {
    {"attention", MG_KEYWORDS(attention),
     "attention(qkv, batch, heads, p=0, site=0, first_head=0, *, rotary, legacy_mask=False), with heads = (groups, "
     "heads_per_group, head_size). A row of qkv holds each group's queries, key and value."},
    {"attend_cache", attend_cache, METH_VARARGS,
     "attend_cache(qkv, cache, runs, heads): query t of qkv attends to the slots [runs[0, t], runs[1, t]) of a cache "
     "[slots, groups, 2, head_size]. `runs` is int32 on the host. There is no gradient."},
    {"why_slow_attention", why_slow_attention, METH_VARARGS,
     "why_slow_attention(dtype, head_size): why such a layer misses the default device's fastest kernels, or None."},
    {"why_slow_scan", why_slow_scan, METH_VARARGS,
     "why_slow_scan(dtype, head_size, state_size): the same for Mamba's scan."},
    {0},
};
