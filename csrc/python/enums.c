/* The C enums and limits that Python uses, exported so that it never repeats their values. */
#include "bindings.h"

#include "csrc/comm/parallel_state.h"
#include "csrc/data/glm.h"
#include "csrc/ops/tp_mappings.h"

typedef struct {
    const char *name, *prefix; /* Python's members are C's without the prefix */
    const char *const *members;
} enum_spec;

/* `list` is the macro from which MG_ENUM_MEMBER makes the C enum. */
#define MEMBER_NAME(member) #member,
#define ENUM(name, prefix, list)                                       \
    {                                                                  \
        name, prefix, (const char *const[]) { list(MEMBER_NAME) NULL } \
    }

static const enum_spec enums[] = {
    ENUM("Activation", "MG_", MG_ACTIVATIONS),
    ENUM("Gate", "MG_", MG_GATES),
    ENUM("UpdateRule", "MG_", MG_UPDATE_RULES),
    ENUM("StateFormat", "MG_STATE_", MG_STATE_FORMATS),
    ENUM("ScoreFunction", "MG_SCORE_", MG_SCORE_FUNCTIONS),
    ENUM("GLMRow", "MG_GLM_", MG_GLM_ROW_KINDS),
    ENUM("Collective", "MG_", MG_COLLECTIVES),
    ENUM("CommFlag", "MG_", MG_COMM_FLAGS),
    ENUM("GroupName", "MG_GROUP_", MG_GROUP_NAMES),
    ENUM("TensorMapping", "MG_MAPPING_", MG_MAPPINGS),
    ENUM("GLMTask", "MG_GLM_", MG_GLM_TASKS),
    ENUM("GLMEncoding", "MG_GLM_", MG_GLM_ENCODINGS),
};

static const struct {
    const char *name;
    long value;
} constants[] = {
    {"MAX_HEAD_SIZE", MG_MAX_HEAD_SIZE},           {"MAX_STATE_SIZE", MG_MAX_STATE_SIZE},
    {"MAX_CONV_WIDTH", MG_MAX_CONV_WIDTH},         {"MAX_BATCH_TOKENS", MG_MAX_BATCH_TOKENS},
    {"MAX_ROUTER_EXPERTS", MG_MAX_ROUTER_EXPERTS}, {"MAX_POSITIONS", MG_MAX_POSITIONS},
    {"SKINNY_GEMM_ROWS", MG_SKINNY_GEMM_ROWS},     {"STATE_BLOCK", MG_STATE_BLOCK},
    {"NCCL_UNIQUE_ID_BYTES", MG_UNIQUE_ID_BYTES},  {"FP8_WIDTH_MULTIPLE", MG_FP8_ALIGNMENT},
};

static int add_enum(PyObject *module, PyObject *enum_module, const enum_spec *spec) {
    PyObject *members = PyList_New(0);
    for (int i = 0; members && spec->members[i]; i++) {
        PyObject *pair = Py_BuildValue("si", spec->members[i] + strlen(spec->prefix), i);
        if (!pair || PyList_Append(members, pair) < 0)
            Py_CLEAR(members);
        Py_XDECREF(pair);
    }
    PyObject *type = members ? PyObject_CallMethod(enum_module, "IntEnum", "sO", spec->name, members) : NULL;
    PyObject *module_name = type ? PyModule_GetNameObject(module) : NULL;
    const int status = !module_name || PyObject_SetAttrString(type, "__module__", module_name) < 0
                           ? -1
                           : PyModule_AddObjectRef(module, spec->name, type);
    Py_XDECREF(module_name);
    Py_XDECREF(type);
    Py_XDECREF(members);
    return status;
}

int mg_py_add_enums(PyObject *module) {
    PyObject *enum_module = PyImport_ImportModule("enum");
    int status = enum_module ? 0 : -1;
    for (size_t i = 0; status == 0 && i < sizeof enums / sizeof enums[0]; i++)
        status = add_enum(module, enum_module, enums + i);
    for (size_t i = 0; status == 0 && i < sizeof constants / sizeof constants[0]; i++)
        status = PyModule_AddIntConstant(module, constants[i].name, constants[i].value);
    Py_XDECREF(enum_module);
    return status;
}
