/* The layer types. Each is a struct of members that a Python subclass sets as attributes: objects (parameters and
 * sublayers) and plain values. Its forward method checks the members and runs the fused ops. */
#pragma once
#include "bindings.h"

enum { MG_MAX_MEMBERS = 10 };

typedef struct {
    PyObject ob_base;
    PyObject *members[MG_MAX_MEMBERS];
    char training;
} mg_layer;

/* The base of a layer whose weight is sharded over the tensor-parallel ranks. */
typedef struct {
    mg_layer base;
    char sequence_parallel;
} mg_tp_layer;
enum { MG_GROUP_MEMBER = MG_MAX_MEMBERS - 1 };
#define MG_TP_MEMBERS \
    MG_OBJECT_MEMBER("group", MG_GROUP_MEMBER), MG_VALUE_MEMBER(mg_tp_layer, sequence_parallel, T_BOOL)

#define MG_OBJECT_MEMBER(name, index) \
    { name, T_OBJECT, offsetof(mg_layer, members[index]) }
#define MG_VALUE_MEMBER(type, field, kind) \
    { #field, kind, offsetof(type, field) }
#define MG_LAYER_TYPE_SPEC(name, type, doc, members, methods)                           \
    {                                                                                   \
        "megac._C." name, sizeof(type), 0, MG_TYPE_FLAGS, (PyType_Slot[]) {             \
            {Py_tp_doc, doc}, {Py_tp_members, members}, {Py_tp_methods, methods}, { 0 } \
        }                                                                               \
    }

static inline PyObject *mg_member(PyObject *layer, int index) { return ((mg_layer *)layer)->members[index]; }
static inline bool mg_has_member(PyObject *layer, int index) {
    return mg_member(layer, index) && mg_member(layer, index) != Py_None;
}
/* Returns the member if it has this type, and otherwise NULL with the error set. */
PyObject *mg_typed_member(PyObject *layer, int index, mg_type_id type);

/* These read a norm's parameters, and a layer's tensor-parallel settings. A NULL layer passes its error on. */
int mg_py_norm(PyObject *layer, mg_norm *norm);
int mg_py_tensor_parallel(PyObject *layer, mg_tensor_parallel *tp);
/* Reads the FP8State that a layer holds for `weight`. *state is NULL if the member is None, and in eval mode. */
int mg_py_fp8(PyObject *layer, int index, const mg_tensor *weight, mg_fp8_state **state);
/* The same from the object itself, which may be NULL. */
int mg_py_active_fp8(PyObject *self, bool training, const mg_tensor *weight, mg_fp8_state **state);

/* Runs a column-parallel linear layer. Its output has all of the batch's tokens, even under sequence parallelism. */
mg_tensor *mg_py_column_linear(PyObject *linear, mg_tensor *x, const mg_batch *batch);

/* Attention, the MLP and the Mamba mixer are residual branches, each of which ends in a row-parallel linear layer. */

/* Runs a branch. `sum` is NULL, or the residual that the last GEMM may add in its epilogue: see mg_linear_params. */
typedef mg_tensor *mg_branch_fn(PyObject *self, mg_tensor *x, const mg_batch *batch, mg_residual_sum *sum);

/* Reads the parameters and tensor-parallel settings of a branch's last linear layer. */
int mg_py_output_projection(PyObject *linear, const mg_batch *batch, mg_residual_sum *sum, mg_linear_params *params,
                            mg_tensor_parallel *tp);
/* Implements a branch's method forward_add_residual. */
PyObject *mg_py_forward_add_residual(PyObject *self, PyObject *args, mg_branch_fn *run);
#define MG_FORWARD_ADD_RESIDUAL_METHOD(function)                                                                   \
    {                                                                                                              \
        "forward_add_residual", function, METH_VARARGS,                                                            \
            "forward_add_residual(residual, alpha, x, batch): alpha * residual + forward(x, batch). On a GPU the " \
            "last GEMM adds the residual in its epilogue."                                                         \
    }
