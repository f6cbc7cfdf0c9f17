/* What the bindings share. They convert arguments, call the core inside a scope, and raise its errors.
 * Every converter fails at once if an exception is already set, so calls chain as they do in the core. */
#pragma once
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <structmember.h>

#include "csrc/ops/attention.h"
#include "csrc/ops/tp_mappings.h"

// clang-format off
typedef enum {
    MG_TENSOR_TYPE, MG_BATCH_TYPE, MG_OPTIMIZER_TYPE, MG_PARALLEL_STATE_TYPE, MG_ROTARY_TYPE,
    MG_GROUP_TYPE, MG_BUCKET_TYPE, MG_FP8_STATE_TYPE, MG_GRAPH_TYPE,
    MG_LAYER_TYPE, /* the base of all that follow */
    MG_EMBEDDING_TYPE, MG_COLUMN_LINEAR_TYPE, MG_ROW_LINEAR_TYPE, MG_NORM_TYPE, MG_ATTENTION_TYPE, MG_MLP_TYPE,
    MG_LM_HEAD_TYPE, MG_MIXER_TYPE,
    MG_TYPE_COUNT
} mg_type_id;
// clang-format on

typedef struct {
    PyTypeObject *types[MG_TYPE_COUNT];
    PyObject *dtypes[MG_BOOL + 1]; /* NumPy's */
    PyObject *device_error, *device_opener;
} mg_state;
/* The module's state. Devices belong to the process, so one interpreter imports the module. */
extern mg_state *mg_py;

#define MG_TYPE_FLAGS (Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_IMMUTABLETYPE)
#define MG_KEYWORDS(function) (PyCFunction)(void (*)(void))(function), METH_VARARGS | METH_KEYWORDS
#define MG_PARSE(format, names, ...) PyArg_ParseTupleAndKeywords(args, kwargs, format, names, __VA_ARGS__)
#define MG_NAMES(...) ((char *[]){__VA_ARGS__, NULL})

/* ---- convert.c ---- */

/* Raises the core's error, unless Python has one already. Returns NULL. */
PyObject *mg_py_raise(void);
/* Evaluates a tensor, or a status, in a scope of its own, and gives it to Python. */
#define MG_TENSOR_RESULT(...)                        \
    __extension__({                                  \
        const mg_scope scope_ = mg_open_scope();     \
        PyObject *result_ = mg_py_wrap(__VA_ARGS__); \
        mg_close_scope(scope_);                      \
        result_;                                     \
    })
#define MG_NONE_RESULT(...)                               \
    __extension__({                                       \
        const mg_scope scope_ = mg_open_scope();          \
        const int status_ = (__VA_ARGS__);                \
        mg_close_scope(scope_);                           \
        status_ < 0 ? mg_py_raise() : Py_NewRef(Py_None); \
    })

/* The tp_new of a type that is initialized once: allocates an object, and calls `init` on it in a scope. */
PyObject *mg_py_new(PyTypeObject *type, initproc init, PyObject *args, PyObject *kwargs);

int mg_py_import_numpy(void);
/* Each returns 1, or 0 with an exception set, as "O&" wants. None leaves the destination as it is. */
int mg_py_dtype(PyObject *object, void *dtype);
int mg_py_device(PyObject *object, void *device);
/* Sizes given as f(2, 3) or f((2, 3)). */
int mg_py_shape(PyObject *args, void *shape);
PyObject *mg_py_shape_tuple(mg_shape shape);
/* An axis of t, counted from either end, or -1 with the error set. */
int mg_py_axis(const mg_tensor *t, long axis);

/* A copy of anything that NumPy takes, on the host: float64 becomes float32, and other integers int64. */
mg_tensor *mg_py_from_array(PyObject *object);
PyObject *mg_py_to_array(mg_tensor *t);
/* A Tensor as it is; other data on the host if integer, else on the default device. */
mg_tensor *mg_py_as_tensor(PyObject *object);

/* ---- enums.c ---- */

int mg_py_add_enums(PyObject *module);

/* ---- tensor.c ---- */

/* A Tensor's value may be lazy. A residual add is deferred so that the next norm can fuse it, and a parameter is
 * initialized on first use. */
typedef struct {
    PyObject ob_base;
    mg_tensor *tensor;
    mg_residual_sum sum; /* pending while sum.branch is set */
    bool grad_enabled;   /* the grad mode when the add was deferred */
    uint64_t version;    /* of the add's operands at that time */
    PyObject *weak_references;
} mg_py_tensor_object;

static inline bool mg_py_is_tensor(PyObject *object) {
    return PyObject_TypeCheck(object, mg_py->types[MG_TENSOR_TYPE]);
}
/* A new Tensor that retains t; for NULL, raises. */
PyObject *mg_py_wrap(mg_tensor *t);
PyObject *mg_py_wrap_sum(const mg_residual_sum *sum);
/* A Tensor's value, retained by the open scope. */
mg_tensor *mg_py_tensor(PyObject *object);
/* The same where None or an unset member is allowed. Returns -1 on failure. */
int mg_py_optional(PyObject *object, mg_tensor **t);
/* mg_normalize of a Tensor, fused with its residual add if that is still pending. */
mg_tensor *mg_py_normalize(PyObject *object, const mg_norm *norm, mg_tensor **passthrough);

/* ---- attention.c ---- */

/* A converter for "O&", of a Rotary to its mg_rotary *. */
int mg_py_rotary(PyObject *object, void *rotary);

/* ---- batch.c ---- */

const mg_batch *mg_py_batch(PyObject *object);
/* Integers or bools, on the host and as `dtype`. `what` names them, in the plural. */
mg_tensor *mg_py_host_integers(const char *what, PyObject *object, mg_dtype dtype);

/* ---- graph.c ---- */

/* Waits for the device without the GIL. */
int mg_py_wait(mg_device *device);

/* ---- fp8.c ---- */

/* The state of an FP8State. */
mg_fp8_state *mg_py_fp8_state(PyObject *self);

/* ---- group.c ---- */

typedef struct {
    PyObject ob_base;
    mg_group *group;
} mg_py_group_object;

/* A converter for "O&". None, an unset member and a group of one rank all give NULL. */
int mg_py_group(PyObject *object, void *group);
/* The group's ProcessGroup, which is created as a `type` at the first call and is never freed. For NULL, raises. */
PyObject *mg_py_wrap_group(PyTypeObject *type, mg_group *group);

/* ---- bucket.c ---- */

struct mg_bucket *mg_py_bucket(PyObject *object);

/* ---- The types and functions that each file adds to the module ---- */

extern PyType_Spec mg_tensor_spec, mg_group_spec, mg_bucket_spec, mg_fp8_state_spec, mg_graph_spec, mg_batch_spec,
    mg_optimizer_spec, mg_parallel_state_spec, mg_rotary_spec, mg_layer_spec, mg_embedding_spec, mg_column_linear_spec,
    mg_row_linear_spec, mg_norm_spec, mg_attention_spec, mg_mlp_spec, mg_lm_head_spec, mg_mixer_spec;
extern PyMethodDef mg_runtime_functions[], mg_comm_functions[], mg_math_functions[], mg_shape_functions[],
    mg_autograd_functions[], mg_layer_functions[], mg_attention_functions[], mg_latent_attention_functions[],
    mg_batch_functions[], mg_index_functions[], mg_glm_functions[], mg_fp8_functions[], mg_padding_functions[],
    mg_sampling_functions[], mg_dlpack_functions[], mg_router_functions[], mg_experts_functions[],
    mg_dispatch_functions[], mg_profile_functions[];
extern PyMethodDef mg_math_methods[], mg_shape_methods[], mg_cast_methods[], mg_write_methods[],
    mg_dlpack_methods[]; /* of Tensor */
