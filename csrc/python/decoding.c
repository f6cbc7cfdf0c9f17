/* Choosing tokens from logits. */
#include "bindings.h"

static int read_rule(PyObject *item, mg_sampling_params *rule) {
    float temperature;
    unsigned long long seed, step;
    *rule = (mg_sampling_params){0};
    if (!PyTuple_Check(item))
        return mg_refuse(MG_ETYPE, "choose: a rule is a %s, expected a tuple", Py_TYPE(item)->tp_name);
    if (!PyArg_ParseTuple(item, "fifKKii", &temperature, &rule->top_k, &rule->top_p, &seed, &step, &rule->forced,
                          &rule->banned))
        return -1;
    rule->inverse_temperature = 1 / temperature;
    rule->draw = (double)(mg_fold_in(mg_fold_in(seed, 0), step) >> 11) * 0x1p-53;
    return 0;
}

static mg_tensor *read_rules(PyObject *tuple) {
    mg_tensor *rules = mg_new_sampling_params(PyTuple_GET_SIZE(tuple));
    for (Py_ssize_t i = 0; rules && i < PyTuple_GET_SIZE(tuple); i++)
        if (read_rule(PyTuple_GET_ITEM(tuple, i), (mg_sampling_params *)mg_data(rules) + i) < 0)
            return NULL;
    return rules;
}

static PyObject *choose(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *logits, *rules;
    int classes, tokens, top_logprobs;
    if (!PyArg_ParseTuple(args, "OO!iii", &logits, &PyTuple_Type, &rules, &classes, &tokens, &top_logprobs))
        return NULL;
    return MG_TENSOR_RESULT(mg_sample(mg_py_tensor(logits), read_rules(rules), classes, tokens, top_logprobs));
}

PyMethodDef mg_decoding_functions[] = {
    {"choose", choose, METH_VARARGS,
     "choose(logits, rules, classes, tokens, listed): int32 [rows, 1 + listed, 2], each row's chosen token and its "
     "likeliest, each with the bits of its fp32 log-probability. A row's rule is (temperature, top_k, top_p, seed, "
     "step, forced, banned)."},
    {0},
};
