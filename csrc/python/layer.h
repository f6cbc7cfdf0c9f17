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
#define MG_LAYER_SPEC(name, type, doc, members, methods)                                \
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

/* Runs a column-parallel linear layer. Its output has all of the batch's tokens, even under sequence parallelism. */
mg_tensor *mg_py_column_linear(PyObject *linear, mg_tensor *x, const mg_batch *batch);
