/* The bindings of multi-latent attention. */
#include "bindings.h"

#include "csrc/ops/latent_attention.h"

/* A converter for "O&", of the tuple (q, shared_key, rotary, heads, first_head, scale, overwrites_q). */
typedef struct {
    mg_latent_inputs inputs;
    PyObject *q, *shared_key;
} python_inputs;

static int parse_inputs(PyObject *tuple, void *result) {
    python_inputs *parsed = result;
    mg_latent_inputs *in = &parsed->inputs;
    int overwrites_q;
    if (!PyArg_Parse(tuple, "(OOO&iifp)", &parsed->q, &parsed->shared_key, mg_py_rotary, &in->rotary, &in->heads,
                     &in->first_head, &in->scale, &overwrites_q))
        return 0;
    in->overwrites_q = overwrites_q;
    return 1;
}

static const mg_latent_inputs *with_tensors(python_inputs *parsed) {
    parsed->inputs.q = mg_py_tensor(parsed->q);
    parsed->inputs.shared_key = mg_py_tensor(parsed->shared_key);
    return &parsed->inputs;
}

static mg_tensor *run(const mg_latent_inputs *inputs, mg_tensor *kv, const mg_batch *batch, float p, uint64_t site,
                      PyObject *cache) {
    if (!batch)
        return NULL;
    return cache == Py_None ? mg_latent_attention(inputs, kv, batch, mg_batch_dropout(batch, p, site))
                            : mg_latent_attention_with_kv_cache(inputs, kv, batch, mg_py_tensor(cache));
}

static PyObject *latent_attention(PyObject *Py_UNUSED(module), PyObject *args) {
    python_inputs parsed;
    PyObject *kv, *batch, *cache;
    float p;
    unsigned long site;
    if (!PyArg_ParseTuple(args, "O&OOfkO", parse_inputs, &parsed, &kv, &batch, &p, &site, &cache))
        return NULL;
    return MG_TENSOR_RESULT(run(with_tensors(&parsed), mg_py_tensor(kv), mg_py_batch(batch), p, site, cache));
}

static PyObject *absorbed_attention(PyObject *Py_UNUSED(module), PyObject *args) {
    python_inputs parsed;
    PyObject *latent, *weight, *batch, *cache;
    if (!PyArg_ParseTuple(args, "O&OOOO", parse_inputs, &parsed, &latent, &weight, &batch, &cache))
        return NULL;
    return MG_TENSOR_RESULT(mg_absorbed_attention(with_tensors(&parsed), mg_py_tensor(latent), mg_py_tensor(weight),
                                                  mg_py_batch(batch), mg_py_tensor(cache)));
}

PyMethodDef mg_latent_attention_functions[] = {
    {"latent_attention", latent_attention, METH_VARARGS,
     "latent_attention(inputs, kv, batch, p, site, cache): MLA between its projections, with inputs = (q, shared_key, "
     "rotary, heads, first_head, scale, overwrites_q). The cache is None, or has each head's key and value."},
    {"absorbed_attention", absorbed_attention, METH_VARARGS,
     "absorbed_attention(inputs, latent, weight, batch, cache): the same for kv = latent @ weight.t(), with a cache of "
     "the latent and the rotated shared key."},
    {0},
};
