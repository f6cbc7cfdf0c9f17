/* The ParallelState type: this rank's place in the grid. Axes go by the letters t, c, d and p. */
#include "bindings.h"
#include "csrc/comm/parallel_state.h"

typedef struct {
    PyObject ob_base;
    mg_grid grid;
} state_object;
#define GRID (&((state_object *)self)->grid)

static PyObject *new_state(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    int rank = 0, world_size = 1, tensor = 1, context = 1, pipeline = 1, data_last = 0;
    mg_grid grid;
    if (!MG_PARSE("|iiiiip", MG_NAMES("rank", "world_size", "tensor", "context", "pipeline", "data_last"), &rank,
                  &world_size, &tensor, &context, &pipeline, &data_last) ||
        mg_make_grid(&grid, rank, world_size, tensor, context, pipeline, data_last) < 0)
        return mg_py_raise();
    PyObject *self = type->tp_alloc(type, 0);
    if (self)
        *GRID = grid;
    return self;
}

static PyObject *ranks(PyObject *self, PyObject *args) {
    static const char letters[] = "tcdp";
    const char *named;
    if (!PyArg_ParseTuple(args, "s", &named))
        return NULL;
    unsigned axes = 0;
    for (; *named; named++) {
        const char *found = strchr(letters, *named);
        if (!found)
            return PyErr_Format(PyExc_ValueError, "the axes are t, c, d and p; got %R", PyTuple_GET_ITEM(args, 0));
        axes |= 1u << (found - letters);
    }
    PyObject *members = PyList_New(0);
    for (int rank = 0; members && rank < GRID->world_size; rank++) {
        if (!mg_in_group(GRID, rank, axes))
            continue;
        PyObject *number = PyLong_FromLong(rank);
        if (!number || PyList_Append(members, number) < 0)
            Py_CLEAR(members);
        Py_XDECREF(number);
    }
    return members;
}

PyType_Spec mg_parallel_state_spec = {
    "megac._C.ParallelState",
    sizeof(state_object),
    0,
    MG_TYPE_FLAGS,
    (PyType_Slot[]){
        {Py_tp_doc, "ParallelState(rank=0, world_size=1, tensor=1, context=1, pipeline=1, data_last=False)."},
        {Py_tp_new, new_state},
        {Py_tp_members,
         (PyMemberDef[]){
             {"rank", T_INT, offsetof(state_object, grid.rank), READONLY},
             {"world_size", T_INT, offsetof(state_object, grid.world_size), READONLY},
             {0},
         }},
        {Py_tp_methods,
         (PyMethodDef[]){
             {"ranks", ranks, METH_VARARGS,
              "ranks(axes): those that differ from this one only along the axes, rising."},
             {0},
         }},
        {0},
    },
};
