/* Reads the plan of megac/optim/muon_plan.py into an mg_muon. Parsers return 0 on failure, as PyArg_Parse does. */
#include "csrc/ops/tensor_ops.h"
#include "optimizer.h"

/* Row numbers in [lowest, end), or None. */
static int parse_rows(PyObject *object, int lowest, int64_t end, const mg_muon_task *task, mg_tensor **out) {
    if (object == Py_None)
        return 1;
    mg_tensor *rows = mg_py_host_integers("rows", object, MG_I32);
    const int32_t *numbers = mg_data(rows);
    for (int64_t i = 0; rows && i < mg_numel(rows); i++)
        if (numbers[i] < lowest || numbers[i] >= end)
            rows = mg_fail(MG_EINDEX, "Muon: a matrix has no row %d", numbers[i]);
    *out = mg_retain(mg_to_device(mg_reshape(rows, MG_SHAPE(-1)), mg_device_of(task->bucket->weights)));
    return *out != NULL;
}

static int parse_parts(PyObject *parts, PyObject *own_rows, mg_muon_task *task) {
    const mg_shape shape = task->slot->parameter->shape;
    const int64_t rows = shape.dim[shape.ndim - 2 + task->transposes] * mg_group_size(task->gather_group);
    int64_t concatenated = 0;
    for (mg_muon_part *part = task->parts; part < task->parts + task->n_parts; part++) {
        PyObject *numbers;
        if (!PyArg_Parse(PyTuple_GET_ITEM(parts, part - task->parts), "(Od)", &numbers, &part->scale) ||
            !parse_rows(numbers, 0, rows, task, &part->rows))
            return 0;
        concatenated += part->rows ? mg_numel(part->rows) : rows;
    }
    return parse_rows(own_rows, -1, concatenated, task, &task->own_rows);
}

static bool is_valid(const mg_optimizer *optimizer, const mg_muon_task *task) {
    const mg_muon_task *previous = task > optimizer->muon.tasks ? task - 1 : NULL;
    bool is_own = false;
    for (int i = 0; i < optimizer->n_buckets; i++)
        is_own |= optimizer->buckets[i] == task->bucket;
    const mg_bucket *bucket = task->bucket;
    const mg_tensor *parameter = task->slot ? task->slot->parameter : NULL;
    if (!is_own || !parameter || parameter->shape.ndim < 2 || bucket->rule != MG_MUON || !bucket->n_segments)
        return false;
    const int64_t size = parameter->shape.dim[parameter->shape.ndim - 2] * mg_cols(parameter);
    const bool continues_round =
        previous && task->owner == previous->owner + 1 && bucket->zero_stage && previous->bucket->zero_stage &&
        bucket->replica_group == previous->bucket->replica_group && task->owner < bucket->replica_group->size;
    return size > 0 && task->first >= 0 && task->count > 0 && task->count <= mg_numel(parameter) / size - task->first &&
           task->first * size % MG_STATE_BLOCK == 0 && (!task->owner || continues_round) && task->n_parts > 0 &&
           task->n_parts <= MG_MUON_MAX_PARTS;
}

static int parse_task(PyObject *item, const mg_optimizer *optimizer, mg_muon_task *task) {
    PyObject *bucket, *parts, *own_rows;
    mg_tensor *parameter;
    if (!PyArg_Parse(item, "(OO&lli(pO&O&O!O))", &bucket, mg_py_parameter, &parameter, &task->first, &task->count,
                     &task->owner, &task->transposes, mg_py_group, &task->gather_group, mg_py_group,
                     &task->reduce_group, &PyTuple_Type, &parts, &own_rows) ||
        !(task->bucket = mg_py_bucket(bucket)))
        return 0;
    task->slot = mg_find_slot(task->bucket, parameter);
    task->n_parts = (int)PyTuple_GET_SIZE(parts);
    if (!is_valid(optimizer, task)) {
        PyErr_SetString(PyExc_ValueError, "Muon: the plan does not fit the buckets");
        return 0;
    }
    return parse_parts(parts, own_rows, task);
}

int mg_py_parse_muon(PyObject *args, mg_optimizer *optimizer) {
    mg_muon *muon = &optimizer->muon;
    PyObject *iterations, *tasks;
    if (!PyArg_ParseTuple(args, "O&O!O!", mg_py_dtype, &muon->dtype, &PyTuple_Type, &iterations, &PyTuple_Type, &tasks))
        return -1;
    if (muon->dtype != MG_F32 && muon->dtype != MG_BF16)
        return mg_refuse(MG_ETYPE, "Muon iterates in float32 or bfloat16, not %s", mg_dtype_name(muon->dtype));
    muon->n_iterations = (int)PyTuple_GET_SIZE(iterations);
    muon->n_tasks = (int)PyTuple_GET_SIZE(tasks);
    muon->iterations = mg_calloc((size_t)muon->n_iterations, sizeof *muon->iterations);
    muon->tasks = mg_calloc((size_t)muon->n_tasks, sizeof *muon->tasks);
    bool parsed = muon->iterations && muon->tasks;
    for (int i = 0; parsed && i < muon->n_iterations; i++)
        parsed = PyArg_Parse(PyTuple_GET_ITEM(iterations, i), "(ddd)", &muon->iterations[i].a, &muon->iterations[i].b,
                             &muon->iterations[i].c);
    for (int i = 0; parsed && i < muon->n_tasks; i++)
        parsed = parse_task(PyTuple_GET_ITEM(tasks, i), optimizer, muon->tasks + i);
    return parsed ? 0 : -1;
}
