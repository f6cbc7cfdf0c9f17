/* The binding of the experts' op. */
#include "layer.h"

#include "csrc/ops/experts.h"

typedef struct {
    PyObject *weight, *bias, *fp8;
} linear_objects;

static int read_linear(linear_objects from, bool training, mg_grouped_linear *to) {
    if (!(to->weight = mg_py_tensor(from.weight)) || mg_py_optional(from.bias, &to->bias) < 0)
        return -1;
    return mg_py_active_fp8(from.fp8, training, to->weight, &to->fp8);
}

static PyObject *experts(PyObject *Py_UNUSED(module), PyObject *args, PyObject *kwargs) {
    PyObject *x, *ids, *weights;
    linear_objects fc1 = {0}, fc2 = {0};
    mg_experts_params params = {0};
    int weights_on_input = false, training = true;
    long long max_rows = -1;
    if (!MG_PARSE("OOOOOII|OOipOOpL",
                  MG_NAMES("x", "ids", "weights", "fc1", "fc2", "activation", "gate", "fc1_bias", "fc2_bias",
                           "first_expert", "weights_on_input", "fc1_fp8", "fc2_fp8", "training", "max_rows"),
                  &x, &ids, &weights, &fc1.weight, &fc2.weight, &params.function, &params.gate, &fc1.bias, &fc2.bias,
                  &params.first_expert, &weights_on_input, &fc1.fp8, &fc2.fp8, &training, &max_rows))
        return NULL;
    params.weights_on_input = weights_on_input;
    params.max_rows = max_rows;
    return MG_TENSOR_RESULT(read_linear(fc1, training, &params.fc1) < 0 || read_linear(fc2, training, &params.fc2) < 0
                                ? NULL
                                : mg_experts(mg_py_tensor(x), mg_py_tensor(ids), mg_py_tensor(weights), &params));
}

PyMethodDef mg_experts_functions[] = {
    {"experts", MG_KEYWORDS(experts),
     "experts(x, ids, weights, fc1, fc2, activation, gate, fc1_bias=None, fc2_bias=None, first_expert=0, "
     "weights_on_input=False, fc1_fp8=None, fc2_fp8=None, training=True, max_rows=-1): for each token, the weighted "
     "sum of the MLPs that its ids name. x is [tokens, d], ids int32 and weights fp32 [tokens, k], fc1 [experts, f or "
     "2f, d] and fc2 [experts, d, f]. An id outside [first_expert, first_expert + experts) adds nothing, and max_rows "
     "promises that at most so many are inside. The FP8 states apply only in training."},
    {0},
};
