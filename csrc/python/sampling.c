/* The binding of the sampler, which picks each row's next token from its logits. */
#include "bindings.h"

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

static mg_tensor *read_params(PyObject *tuple) {
    mg_tensor *params = mg_new_sampling_params(PyTuple_GET_SIZE(tuple));
    for (Py_ssize_t i = 0; params && i < PyTuple_GET_SIZE(tuple); i++)
        if (read_row_params(PyTuple_GET_ITEM(tuple, i), (mg_sampling_params *)mg_data(params) + i) < 0)
            return NULL;
    return params;
}

static PyObject *sample(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *logits, *params;
    int softmax_vocab_size, sampled_vocab_size, top_logprobs;
    if (!PyArg_ParseTuple(args, "OO!iii", &logits, &PyTuple_Type, &params, &softmax_vocab_size, &sampled_vocab_size,
                          &top_logprobs))
        return NULL;
    return MG_TENSOR_RESULT(
        mg_sample(mg_py_tensor(logits), read_params(params), softmax_vocab_size, sampled_vocab_size, top_logprobs));
}

PyMethodDef mg_sampling_functions[] = {
    {"sample", sample, METH_VARARGS,
     "sample(logits, params, softmax_vocab_size, sampled_vocab_size, top_logprobs): int32 [rows, 1 + top_logprobs, 2], "
     "each row's sampled token and then its likeliest, each with the bits of its fp32 log-probability. A row's params "
     "are (temperature, top_k, top_p, seed, step, forced, banned)."},
    {0},
};
