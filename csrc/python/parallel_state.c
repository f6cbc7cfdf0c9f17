/* The ParallelState type. */
#include "bindings.h"
#include "csrc/comm/parallel_state.h"

typedef struct {
    PyObject ob_base;
    mg_parallel_state state;
} state_object;

static PyObject *new_state(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *world, *expert_tensor = Py_None;
    mg_parallel_sizes sizes = {.tensor = 1, .context = 1, .pipeline = 1, .expert = 1, .embedding_stages = {-1, -1}};
    int data_last = 0;
    if (!MG_PARSE("O!|iii$iiOp(ii)",
                  MG_NAMES("world", "tensor", "pipeline", "virtual_pipeline", "context", "expert", "expert_tensor",
                           "data_last", "embedding_stages"),
                  mg_py->types[MG_GROUP_TYPE], &world, &sizes.tensor, &sizes.pipeline, &sizes.virtual_pipeline,
                  &sizes.context, &sizes.expert, &expert_tensor, &data_last, &sizes.embedding_stages[0],
                  &sizes.embedding_stages[1]))
        return NULL;
    sizes.data_last = data_last;
    sizes.expert_tensor = sizes.tensor;
    if (expert_tensor != Py_None && !PyArg_Parse(expert_tensor, "i", &sizes.expert_tensor))
        return NULL;
    mg_parallel_state state;
    if (mg_init_parallel_state(&state, ((mg_py_group_object *)world)->group, sizes) < 0)
        return mg_py_raise();
    PyObject *self = type->tp_alloc(type, 0);
    if (self)
        ((state_object *)self)->state = state;
    return self;
}

static PyObject *group(PyObject *self, PyObject *arg) {
    mg_group **groups = ((state_object *)self)->state.groups;
    int name;
    if (!PyArg_Parse(arg, "i", &name))
        return NULL;
    if (name < 0 || name >= MG_GROUP_COUNT)
        return PyErr_Format(PyExc_ValueError, "expected a GroupName, got %d", name);
    return mg_py_wrap_group(Py_TYPE(groups[MG_GROUP_WORLD]->object), groups[name]);
}

PyType_Spec mg_parallel_state_spec = {
    "megac._C.ParallelState",
    sizeof(state_object),
    0,
    MG_TYPE_FLAGS,
    (PyType_Slot[]){
        {Py_tp_doc, "ParallelState(world, tensor=1, pipeline=1, virtual_pipeline=0, *, context=1, expert=1, "
                    "expert_tensor=None, data_last=False, embedding_stages=(-1, -1)): splits the world into this "
                    "rank's process groups. Every "
                    "rank must create it."},
        {Py_tp_new, new_state},
        {Py_tp_members,
         (PyMemberDef[]){
             {"virtual_size", T_INT, offsetof(state_object, state.sizes.virtual_pipeline), READONLY},
             {"virtual_rank", T_INT, offsetof(state_object, state.virtual_rank)},
             {0},
         }},
        {Py_tp_methods,
         (PyMethodDef[]){
             {"group", group, METH_O, "group(name): the process group with that GroupName, of the world's class."},
             {0},
         }},
        {0},
    },
};
