/* megac._C: makes the types and gathers each file's functions. */
#include "bindings.h"

mg_state *mg_py;

static PyType_Spec *const specs[MG_TYPE_COUNT] = {
    [MG_TENSOR_TYPE] = &mg_tensor_spec,         [MG_BATCH_TYPE] = &mg_batch_spec,
    [MG_OPTIMIZER_TYPE] = &mg_optimizer_spec,   [MG_PARALLEL_STATE_TYPE] = &mg_parallel_state_spec,
    [MG_GROUP_TYPE] = &mg_group_spec,           [MG_BUCKET_TYPE] = &mg_bucket_spec,
    [MG_FP8_STATE_TYPE] = &mg_fp8_state_spec,   [MG_GRAPH_TYPE] = &mg_graph_spec,
    [MG_ROTARY_TYPE] = &mg_rotary_spec,         [MG_LAYER_TYPE] = &mg_layer_spec,
    [MG_EMBEDDING_TYPE] = &mg_embedding_spec,   [MG_COLUMN_LINEAR_TYPE] = &mg_column_linear_spec,
    [MG_ROW_LINEAR_TYPE] = &mg_row_linear_spec, [MG_NORM_TYPE] = &mg_norm_spec,
    [MG_ATTENTION_TYPE] = &mg_attention_spec,   [MG_MLP_TYPE] = &mg_mlp_spec,
    [MG_LM_HEAD_TYPE] = &mg_lm_head_spec,       [MG_MIXER_TYPE] = &mg_mixer_spec,
};

static PyMethodDef *const functions[] = {
    mg_runtime_functions,  mg_comm_functions,     mg_math_functions,      mg_shape_functions,
    mg_autograd_functions, mg_layer_functions,    mg_attention_functions, mg_latent_attention_functions,
    mg_batch_functions,    mg_index_functions,    mg_glm_functions,       mg_fp8_functions,
    mg_padding_functions,  mg_sampling_functions, mg_dlpack_functions,    mg_router_functions,
    mg_experts_functions,  mg_dispatch_functions, mg_profile_functions,
};

/* A spec takes one list of methods, and Tensor's come from several files. */
static PyMethodDef *const tensor_methods[] = {mg_math_methods, mg_shape_methods, mg_cast_methods, mg_write_methods,
                                              mg_dlpack_methods};

static int add_tensor_methods(PyMethodDef *methods) {
    PyTypeObject *type = mg_py->types[MG_TENSOR_TYPE];
    for (PyMethodDef *method = methods; method->ml_name; method++) {
        PyObject *descriptor = PyDescr_NewMethod(type, method);
        const int status = descriptor ? PyObject_SetAttrString((PyObject *)type, method->ml_name, descriptor) : -1;
        Py_XDECREF(descriptor);
        if (status < 0)
            return -1;
    }
    return 0;
}

static int execute(PyObject *module) {
    if (mg_py) {
        PyErr_SetString(PyExc_ImportError, "megac._C can be loaded once in a process");
        return -1;
    }
    mg_py = PyModule_GetState(module);
    mg_py->device_error =
        PyErr_NewExceptionWithDoc("megac.DeviceError", "A device is missing, or has failed.", PyExc_RuntimeError, NULL);
    if (PyModule_AddObjectRef(module, "DeviceError", mg_py->device_error) < 0 || mg_py_import_numpy() < 0 ||
        mg_py_add_enums(module) < 0)
        return -1;
    for (int id = 0; id < MG_TYPE_COUNT; id++) {
        PyObject *base = id > MG_LAYER_TYPE ? (PyObject *)mg_py->types[MG_LAYER_TYPE] : NULL;
        mg_py->types[id] = (PyTypeObject *)PyType_FromModuleAndSpec(module, specs[id], base);
        if (!mg_py->types[id] || PyModule_AddType(module, mg_py->types[id]) < 0)
            return -1;
    }
    for (size_t i = 0; i < Py_ARRAY_LENGTH(functions); i++)
        if (PyModule_AddFunctions(module, functions[i]) < 0)
            return -1;
    for (size_t i = 0; i < Py_ARRAY_LENGTH(tensor_methods); i++)
        if (add_tensor_methods(tensor_methods[i]) < 0)
            return -1;
    /* Makes NumPy leave `array + tensor` to the tensor, which keeps the graph. */
    return PyObject_SetAttrString((PyObject *)mg_py->types[MG_TENSOR_TYPE], "__array_priority__", Py_True);
}

static int traverse(PyObject *module, visitproc visit, void *arg) {
    mg_state *state = PyModule_GetState(module);
    for (int id = 0; id < MG_TYPE_COUNT; id++)
        Py_VISIT(state->types[id]);
    Py_VISIT(state->device_error);
    Py_VISIT(state->device_opener);
    return 0;
}

static int clear(PyObject *module) {
    mg_state *state = PyModule_GetState(module);
    for (int id = 0; id < MG_TYPE_COUNT; id++)
        Py_CLEAR(state->types[id]);
    for (int dtype = 0; dtype <= MG_BOOL; dtype++)
        Py_CLEAR(state->dtypes[dtype]);
    Py_CLEAR(state->device_error);
    Py_CLEAR(state->device_opener);
    return 0;
}

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "megac._C",
    .m_doc = "Tensors, autograd, layers and the optimizer.",
    .m_size = sizeof(mg_state),
    .m_slots = (PyModuleDef_Slot[]){{Py_mod_exec, execute}, {0}},
    .m_traverse = traverse,
    .m_clear = clear,
};

PyMODINIT_FUNC PyInit__C(void) { return PyModuleDef_Init(&definition); }
