/* The binding of the experts' op. */
#include "bindings.h"

#include "csrc/ops/experts.h"

enum { X, IDS, WEIGHTS, FC1, FC2, FC1_BIAS, FC2_BIAS, TENSORS };

static mg_tensor *run_experts(PyObject *const in[TENSORS], mg_experts_params params) {
    params.fc1 = mg_py_tensor(in[FC1]);
    params.fc2 = mg_py_tensor(in[FC2]);
    if (mg_py_optional(in[FC1_BIAS], &params.fc1_bias) < 0 || mg_py_optional(in[FC2_BIAS], &params.fc2_bias) < 0)
        return NULL;
    return mg_experts(mg_py_tensor(in[X]), mg_py_tensor(in[IDS]), mg_py_tensor(in[WEIGHTS]), &params);
}

static PyObject *experts(PyObject *Py_UNUSED(module), PyObject *args, PyObject *kwargs) {
    PyObject *in[TENSORS] = {0};
    mg_experts_params params = {0};
    int weights_on_input = false;
    if (!MG_PARSE("OOOOOII|OOip",
                  MG_NAMES("x", "ids", "weights", "fc1", "fc2", "activation", "gate", "fc1_bias", "fc2_bias",
                           "first_expert", "weights_on_input"),
                  &in[X], &in[IDS], &in[WEIGHTS], &in[FC1], &in[FC2], &params.function, &params.gate, &in[FC1_BIAS],
                  &in[FC2_BIAS], &params.first_expert, &weights_on_input))
        return NULL;
    params.weights_on_input = weights_on_input;
    return MG_TENSOR_RESULT(run_experts(in, params));
}

PyMethodDef mg_experts_functions[] = {
    {"experts", MG_KEYWORDS(experts),
     "experts(x, ids, weights, fc1, fc2, activation, gate, fc1_bias=None, fc2_bias=None, first_expert=0, "
     "weights_on_input=False): for each token, the weighted sum of the MLPs that its ids name. x is [tokens, d], ids "
     "int32 and weights fp32 [tokens, k], fc1 [experts, f or 2f, d] and fc2 [experts, d, f]. An id outside "
     "[first_expert, first_expert + experts) adds nothing."},
    {0},
};
