/* The layer types. Each is a struct of parts (parameters and other layers) and settings, which a Python subclass
 * fills as attributes, and a forward method, which checks them and runs the fused ops. */
#pragma once
#include "bindings.h"

enum { MG_MAX_MEMBERS = 10 };

typedef struct {
    PyObject ob_base;
    PyObject *parts[MG_MAX_MEMBERS];
    char training;
} mg_layer;

/* The start of a layer whose weight is split among tensor ranks. */
typedef struct {
    mg_layer base;
    char sequence_parallel;
} mg_tp_layer;
enum { MG_GROUP_MEMBER = MG_MAX_MEMBERS - 1 };
#define MG_TP_MEMBERS \
    MG_OBJECT_MEMBER("group", MG_GROUP_MEMBER), MG_VALUE_MEMBER(mg_tp_layer, sequence_parallel, T_BOOL)

#define MG_OBJECT_MEMBER(name, index) \
    { name, T_OBJECT, offsetof(mg_layer, parts[index]) }
#define MG_VALUE_MEMBER(type, field, kind) \
    { #field, kind, offsetof(type, field) }
#define MG_LAYER_SPEC(name, type, doc, members, methods)                                \
    {                                                                                   \
        "megac._C." name, sizeof(type), 0, MG_TYPE_FLAGS, (PyType_Slot[]) {             \
            {Py_tp_doc, doc}, {Py_tp_members, members}, {Py_tp_methods, methods}, { 0 } \
        }                                                                               \
    }

static inline PyObject *mg_member(PyObject *layer, int index) { return ((mg_layer *)layer)->parts[index]; }
static inline bool mg_has_member(PyObject *layer, int index) {
    return mg_member(layer, index) && mg_member(layer, index) != Py_None;
}
/* The part, if it has this type; else NULL with the error set. */
PyObject *mg_typed_member(PyObject *layer, int index, mg_type_id type);

/* The parameters of a linear layer, and of a norm. A NULL layer fails. */
int mg_py_affine(PyObject *linear, mg_linear_params *params);
int mg_py_norm(PyObject *layer, mg_norm *norm);
/* The ranks of a split layer. */
int mg_py_tensor_parallel(PyObject *layer, mg_tensor_parallel *tp);

/* A projection into a layer's own width. After it, every rank has all the batch's tokens. */
mg_tensor *mg_py_column_linear(PyObject *linear, mg_tensor *x, const mg_batch *batch);
