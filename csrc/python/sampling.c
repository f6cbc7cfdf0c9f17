/* The binding of the sampler, which picks each row's next token from its logits. */
#include "bindings.h"

#include "csrc/core/graph.h"

static int read_row_params(PyObject *item, mg_sampling_params *params) {
    float temperature;
    unsigned long long seed, step;
    *params = (mg_sampling_params){0};
    if (!PyTuple_Check(item))
        return mg_refuse(MG_ETYPE, "sample: a row's params are a %s, expected a tuple", Py_TYPE(item)->tp_name);
    if (!PyArg_ParseTuple(item, "fifKKii", &temperature, &params->top_k, &params->top_p, &seed, &step, &params->forced,
                          &params->banned))
        return -1;
    params->inverse_temperature = 1 / temperature;
    params->draw = (double)(mg_fold_in(mg_fold_in(seed, 0), step) >> 11) * 0x1p-53;
    return 0;
}

static int check_params(const mg_sampling_params *params, int sampled_vocab_size) {
    if (mg_max(params->forced, params->banned) >= sampled_vocab_size)
        return mg_refuse(MG_EINDEX, "sample: the forced or banned token %d is outside [0, %d)",
                         (int)mg_max(params->forced, params->banned), sampled_vocab_size);
    if (!(params->inverse_temperature > 0 && isfinite(params->inverse_temperature) && params->top_p >= 0 &&
          params->top_k >= 0))
        return mg_refuse(MG_EVALUE,
                         "sample: got temperature %g, top_k %d and top_p %g; expected a temperature above 0, and the "
                         "others at least 0",
                         1 / params->inverse_temperature, params->top_k, params->top_p);
    return 0;
}

static mg_tensor *read_params(PyObject *tuple, int sampled_vocab_size) {
    if (!PyTuple_Check(tuple))
        return mg_fail(MG_ETYPE, "sample: the params are a %s, expected a tuple", Py_TYPE(tuple)->tp_name);
    mg_tensor *params = mg_new_sampling_params(PyTuple_GET_SIZE(tuple));
    for (Py_ssize_t i = 0; params && i < PyTuple_GET_SIZE(tuple); i++) {
        mg_sampling_params *row = (mg_sampling_params *)mg_data(params) + i;
        if (read_row_params(PyTuple_GET_ITEM(tuple, i), row) < 0 || check_params(row, sampled_vocab_size) < 0)
            return NULL;
    }
    return params;
}

static PyObject *pack_sampling_params(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *params;
    int sampled_vocab_size;
    return PyArg_ParseTuple(args, "Oi", &params, &sampled_vocab_size)
               ? MG_TENSOR_RESULT(read_params(params, sampled_vocab_size))
               : NULL;
}

static mg_tensor *params_of(PyObject *object, int sampled_vocab_size) {
    mg_tensor *packed = mg_py_is_tensor(object) ? mg_py_tensor(object) : NULL;
    const bool fits = mg_is_graph_input(packed) && mg_cols(packed) * sizeof(int32_t) == sizeof(mg_sampling_params);
    return fits ? packed : read_params(object, sampled_vocab_size);
}

static PyObject *sample(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *logits, *params;
    int softmax_vocab_size, sampled_vocab_size, top_logprobs;
    if (!PyArg_ParseTuple(args, "OOiii", &logits, &params, &softmax_vocab_size, &sampled_vocab_size, &top_logprobs))
        return NULL;
    return MG_TENSOR_RESULT(mg_sample(mg_py_tensor(logits), params_of(params, sampled_vocab_size), softmax_vocab_size,
                                      sampled_vocab_size, top_logprobs));
}

PyMethodDef mg_sampling_functions[] = {
    {"sample", sample, METH_VARARGS,
     "sample(logits, params, softmax_vocab_size, sampled_vocab_size, top_logprobs): int32 [rows, 1 + top_logprobs, 2], "
     "each row's sampled token and then its likeliest, each with the bits of its fp32 log-probability. A row's params "
     "are (temperature, top_k, top_p, seed, step, forced, banned). In a CUDA graph, `params` is a view of its input."},
    {"pack_sampling_params", pack_sampling_params, METH_VARARGS,
     "pack_sampling_params(params, sampled_vocab_size): checks them, and returns the int32 rows that the kernel "
     "reads."},
    {0},
};
