/* The column-parallel and row-parallel linear layers, and the MLP that is made of one of each. */
#include "layer.h"

enum { WEIGHT, BIAS, FP8, LORA, LORA_A, LORA_B };

typedef struct {
    mg_tp_layer base;
    char skip_bias_add;
} linear_layer;

static bool is_row_parallel(PyObject *linear) { return PyObject_TypeCheck(linear, mg_py->types[MG_ROW_LINEAR_TYPE]); }

/* The member `lora` is a megac.nn.lora.LoRA. Without a batch, the masks come from the next key of the random state. */
static int read_lora(PyObject *linear, const mg_batch *batch, mg_tensor_parallel tp, mg_lora *lora) {
    mg_lora_settings *s = &lora->settings;
    PyObject *settings = mg_member(linear, LORA), *parts;
    unsigned long site;
    float p;
    if (!PyTuple_Check(settings))
        return mg_refuse(MG_ETYPE, "a linear layer's `lora` is a %s, expected a LoRA", Py_TYPE(settings)->tp_name);
    if (!PyArg_ParseTuple(settings, "ffklO", &s->scale, &p, &site, &s->groups, &parts) ||
        !(lora->a = mg_py_tensor(mg_member(linear, LORA_A))) || !(lora->b = mg_py_tensor(mg_member(linear, LORA_B))) ||
        !PyArg_ParseTuple(parts, "(ll)|(ll)(ll)", &s->part[0].first, &s->part[0].rows, &s->part[1].first,
                          &s->part[1].rows, &s->part[2].first, &s->part[2].rows))
        return -1;
    s->parts = (int)PyTuple_GET_SIZE(parts);
    s->first_channel = is_row_parallel(linear) ? mg_group_rank(tp.group) * mg_cols(lora->a) : 0;
    if (p == 0 || !((mg_layer *)linear)->training)
        return 0;
    s->dropout = batch ? mg_batch_dropout(batch, p, site) : (mg_dropout_state){p, mg_next_key()};
    if (batch && batch->shard_coords && !tp.group) /* a replicated layer gets only this rank's tokens */
        s->dropout.coords = batch->shard_coords;
    return 0;
}

/* A row-parallel layer's outputs are all-reduced, so only its first rank adds the bias. */
static int read_members(PyObject *linear, const mg_batch *batch, bool skip_bias, mg_linear_params *params,
                        mg_tensor_parallel *tp) {
    *params = (mg_linear_params){linear ? mg_py_tensor(mg_member(linear, WEIGHT)) : NULL};
    if (!params->weight || mg_py_optional(mg_member(linear, BIAS), &params->bias) < 0 ||
        mg_py_fp8(linear, FP8, params->weight, &params->fp8) < 0 || mg_py_tensor_parallel(linear, tp) < 0)
        return -1;
    params->bias = skip_bias ? NULL : params->bias;
    params->skips_bias = is_row_parallel(linear) && mg_group_rank(tp->group);
    return mg_has_member(linear, LORA) ? read_lora(linear, batch, *tp, &params->lora) : 0;
}

static mg_tensor *run_linear(PyObject *linear, mg_tensor *x, const mg_batch *batch, bool skip_bias) {
    mg_linear_params params;
    mg_tensor_parallel tp;
    if (read_members(linear, batch, skip_bias, &params, &tp) < 0)
        return NULL;
    if (is_row_parallel(linear))
        return mg_leave_tp_region(mg_linear(x, params), tp);
    return mg_column_linear(x, params, tp, batch ? batch->tokens : -1);
}

mg_tensor *mg_py_column_linear(PyObject *linear, mg_tensor *x, const mg_batch *batch) {
    return run_linear(linear, x, batch, false);
}

/* Under tensor parallelism the GEMM gives partial sums, so the residual must wait until after the all-reduce. */
int mg_py_output_projection(PyObject *linear, const mg_batch *batch, mg_residual_sum *sum, mg_linear_params *params,
                            mg_tensor_parallel *tp) {
    if (read_members(linear, batch, false, params, tp) < 0)
        return -1;
    params->sum = tp->group ? NULL : sum;
    return 0;
}

PyObject *mg_py_forward_add_residual(PyObject *self, PyObject *args, mg_branch_fn *run) {
    PyObject *residual, *x, *batch_object;
    mg_residual_sum sum = {0};
    if (!PyArg_ParseTuple(args, "OfOO", &residual, &sum.alpha, &x, &batch_object))
        return NULL;
    const mg_scope scope = mg_open_scope();
    const mg_batch *batch = mg_py_batch(batch_object);
    const bool valid =
        batch && (sum.residual = mg_py_tensor(residual)) && (sum.branch = run(self, mg_py_tensor(x), batch, &sum));
    PyObject *result = valid ? mg_py_wrap_sum(&sum) : mg_py_raise();
    mg_close_scope(scope);
    return result;
}

/* Parses (x, batch=None). */
static bool parse_input(PyObject *args, PyObject **x, const mg_batch **batch) {
    PyObject *batch_object = Py_None;
    if (!PyArg_ParseTuple(args, "O|O", x, &batch_object))
        return false;
    *batch = batch_object == Py_None ? NULL : mg_py_batch(batch_object);
    if (!*batch && batch_object != Py_None)
        mg_py_raise();
    return *batch || batch_object == Py_None;
}

static PyObject *linear_forward(PyObject *self, PyObject *args) {
    PyObject *x;
    const mg_batch *batch;
    if (!parse_input(args, &x, &batch))
        return NULL;
    const bool skips = ((linear_layer *)self)->skip_bias_add && mg_has_member(self, BIAS);
    PyObject *y = MG_TENSOR_RESULT(run_linear(self, mg_py_tensor(x), batch, skips));
    return y ? Py_BuildValue("NO", y, skips ? mg_member(self, BIAS) : Py_None) : NULL;
}

static PyMemberDef linear_members[] = {
    MG_OBJECT_MEMBER("weight", WEIGHT),
    MG_OBJECT_MEMBER("bias", BIAS),
    MG_OBJECT_MEMBER("fp8", FP8),
    MG_OBJECT_MEMBER("lora", LORA),
    MG_OBJECT_MEMBER("lora_A", LORA_A),
    MG_OBJECT_MEMBER("lora_B", LORA_B),
    MG_TP_MEMBERS,
    MG_VALUE_MEMBER(linear_layer, skip_bias_add, T_BOOL),
    {0},
};
static PyMethodDef linear_methods[] = {
    {"forward", linear_forward, METH_VARARGS,
     "forward(x, batch=None): (x W^T + b, None), or with skip_bias_add, (x W^T, b)."},
    {0},
};

PyType_Spec mg_column_linear_spec = MG_LAYER_TYPE_SPEC(
    "ColumnLinear", linear_layer, "A linear layer that is sharded by its outputs.", linear_members, linear_methods);
PyType_Spec mg_row_linear_spec = MG_LAYER_TYPE_SPEC(
    "RowLinear", linear_layer, "A linear layer that is sharded by its inputs.", linear_members, linear_methods);

enum { FC1, FC2 };

typedef struct {
    mg_layer base;
    unsigned activation, gate;
} mlp_layer;

static mg_tensor *run_mlp(PyObject *self, mg_tensor *x, const mg_batch *batch, mg_residual_sum *sum) {
    const mlp_layer *mlp = (mlp_layer *)self;
    if (mlp->activation > MG_IDENTITY || mlp->gate > MG_GATE_SECOND)
        return mg_fail(MG_EVALUE, "mlp: there is no activation %u with gate %u", mlp->activation, mlp->gate);
    PyObject *first = mg_typed_member(self, FC1, MG_COLUMN_LINEAR_TYPE);
    PyObject *second = first ? mg_typed_member(self, FC2, MG_ROW_LINEAR_TYPE) : NULL;
    if (!second)
        return NULL;
    /* Only an adapter's dropout reads the batch. Otherwise x may have any rows. */
    if (!mg_has_member(first, LORA) && !mg_has_member(second, LORA))
        batch = NULL;
    mg_linear_params fc2;
    mg_tensor_parallel tp;
    if (mg_py_output_projection(second, batch, sum, &fc2, &tp) < 0)
        return NULL;
    mg_tensor *inner = mg_py_column_linear(first, x, batch);
    return mg_leave_tp_region(mg_activation_linear(inner, mlp->activation, mlp->gate, fc2), tp);
}

static PyObject *mlp_forward(PyObject *self, PyObject *args) {
    PyObject *x;
    const mg_batch *batch;
    return parse_input(args, &x, &batch) ? MG_TENSOR_RESULT(run_mlp(self, mg_py_tensor(x), batch, NULL)) : NULL;
}

static PyObject *mlp_forward_add_residual(PyObject *self, PyObject *args) {
    return mg_py_forward_add_residual(self, args, run_mlp);
}

static PyMemberDef mlp_members[] = {
    MG_OBJECT_MEMBER("linear_fc1", FC1),
    MG_OBJECT_MEMBER("linear_fc2", FC2),
    MG_VALUE_MEMBER(mlp_layer, activation, T_UINT),
    MG_VALUE_MEMBER(mlp_layer, gate, T_UINT),
    {0},
};
static PyMethodDef mlp_methods[] = {
    {"forward", mlp_forward, METH_VARARGS, "forward(x, batch=None)."},
    MG_FORWARD_ADD_RESIDUAL_METHOD(mlp_forward_add_residual),
    {0},
};

PyType_Spec mg_mlp_spec = MG_LAYER_TYPE_SPEC("MLP", mlp_layer, "fc2(activation(fc1(x))).", mlp_members, mlp_methods);
