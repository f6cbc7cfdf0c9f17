/* Elementwise ops and conversions. */
#include "tensor_ops.h"

typedef struct {
    mg_map_op op;
    mg_value in[3]; /* the tensors among these are in the node's saved list */
} map_attrs;

static mg_tensor *times(mg_tensor *a, mg_tensor *b) { return MG_MAP(MG_MUL, MG_T(a), MG_T(b)); }
static mg_tensor *scaled(mg_tensor *a, double factor) { return MG_MAP(MG_MUL, MG_T(a), MG_F(factor)); }
static mg_tensor *one_minus(mg_tensor *a) { return MG_MAP(MG_SUB, MG_F(1), MG_T(a)); }
static mg_tensor *only_where(mg_tensor *test, mg_tensor *g) { return MG_MAP(MG_WHERE, MG_T(test), MG_T(g), MG_F(0)); }

static mg_value as_tensor(mg_value v, const mg_tensor *like) {
    return v.tensor ? v : MG_T(mg_full(mg_device_of(like), MG_F32, MG_SCALAR_SHAPE, v.number));
}

/* a^0 is constant in a, and 0^b in b, where the formulas would give 0 times infinity. */
static mg_tensor *power_gradient(int i, mg_value base, mg_value exponent, mg_tensor *y, mg_tensor *g) {
    const mg_value a = as_tensor(base, g), b = as_tensor(exponent, g);
    mg_tensor *slope =
        i ? times(y, MG_MAP(MG_LOG, a)) : MG_MAP(MG_MUL, b, MG_T(MG_MAP(MG_POW, a, MG_T(MG_MAP(MG_SUB, b, MG_F(1))))));
    return only_where(MG_MAP(MG_NE, i ? a : b, MG_F(0)), times(g, slope));
}

/* The gradient of input i, before its broadcast is undone, from the result y and its gradient g. */
static mg_tensor *input_gradient(mg_map_op op, int i, const mg_value *in, mg_tensor *y, mg_tensor *g) {
    const mg_value a = in[0], b = in[1];
    switch (op) {
    case MG_NEG:
        return scaled(g, -1);
    case MG_ABS:
        return MG_MAP(MG_WHERE, MG_T(MG_MAP(MG_LT, a, MG_F(0))), MG_T(scaled(g, -1)),
                      MG_T(only_where(MG_MAP(MG_NE, a, MG_F(0)), g)));
    case MG_EXP:
        return times(g, y);
    case MG_LOG:
        return MG_MAP(MG_DIV, MG_T(g), a);
    case MG_SQRT:
        return MG_MAP(MG_DIV, MG_T(g), MG_T(scaled(y, 2)));
    case MG_TANH:
        return times(g, one_minus(times(y, y)));
    case MG_SIGMOID:
        return times(g, times(y, one_minus(y)));
    case MG_ERF: /* 2 / sqrt(pi) * exp(-a^2) */
        return times(scaled(g, 1.1283791670955126), MG_MAP(MG_EXP, MG_T(scaled(MG_MAP(MG_MUL, a, a), -1))));
    case MG_SIN:
        return times(g, MG_MAP(MG_COS, a));
    case MG_COS:
        return times(scaled(g, -1), MG_MAP(MG_SIN, a));
    case MG_SUB:
        return i ? scaled(g, -1) : g;
    case MG_MUL:
        return MG_MAP(MG_MUL, MG_T(g), in[!i]);
    case MG_DIV:
        return MG_MAP(MG_DIV, MG_T(i ? times(scaled(g, -1), y) : g), b);
    case MG_POW:
        return power_gradient(i, a, b, y, g);
    case MG_MOD:
        return i ? times(scaled(g, -1), MG_MAP(MG_FLOOR_DIV, a, b)) : g;
    case MG_MINIMUM: /* a tie goes to the first input */
        return only_where(i ? MG_MAP(MG_LT, b, a) : MG_MAP(MG_LE, a, b), g);
    case MG_MAXIMUM:
        return only_where(i ? MG_MAP(MG_LT, a, b) : MG_MAP(MG_LE, b, a), g);
    case MG_WHERE:
        return i == 1 ? MG_MAP(MG_WHERE, a, MG_T(g), MG_F(0)) : MG_MAP(MG_WHERE, a, MG_F(0), MG_T(g));
    default:
        return g;
    }
}

static bool reads_result(mg_map_op op) {
    return op == MG_EXP || op == MG_SQRT || op == MG_TANH || op == MG_SIGMOID || op == MG_DIV || op == MG_POW;
}

static bool reads_input(mg_map_op op, int i) {
    if (op == MG_WHERE || op == MG_DIV)
        return i == (op == MG_DIV);
    return op == MG_POW || !(reads_result(op) || op == MG_COPY || op == MG_NEG || op == MG_ADD || op == MG_SUB);
}

static int map_backward(mg_node *n) {
    map_attrs *attrs = n->attrs;
    for (int i = 0; i < 3; i++)
        attrs->in[i].tensor = n->saved[i];
    for (int i = 0; i < 3; i++) {
        if (!mg_needs_input_grad(n, i))
            continue;
        mg_tensor *grad = input_gradient(attrs->op, i, attrs->in, n->saved[3], n->grad[0]);
        if (mg_accumulate_grad(n, i, mg_sum_to(grad, n->in[i].shape)) < 0)
            return -1;
    }
    return 0;
}

static int kind_of(mg_dtype dtype) {
    return mg_is_float(dtype) ? MG_IS_FLOAT : dtype == MG_BOOL ? MG_IS_BOOL : MG_IS_INT;
}

/* Floats rank above integers, and those above bools. Within a kind, tensors with axes rank above 0-d tensors, and those
 * above Python numbers. */
static mg_dtype promote(const mg_value *in, int count) {
    mg_dtype result = MG_BOOL;
    int best = 0;
    for (int i = 0; i < count; i++) {
        const mg_tensor *t = in[i].tensor;
        const mg_dtype dtype = t                           ? t->dtype
                               : in[i].kind == MG_IS_FLOAT ? MG_F32
                               : in[i].kind == MG_IS_INT   ? MG_I64
                                                           : MG_BOOL;
        const int rank = 3 * kind_of(dtype) + (t ? 1 + (t->shape.ndim > 0) : 0);
        if (rank > best)
            result = dtype;
        else if (rank == best && dtype != result)
            result = mg_is_float(dtype) ? MG_F32 : MG_I64;
        best = rank > best ? rank : best;
    }
    return result;
}

static int broadcast(mg_shape *shape, mg_shape other) {
    const mg_shape shorter = other.ndim < shape->ndim ? other : *shape;
    mg_shape result = other.ndim < shape->ndim ? *shape : other;
    for (int i = 0, axis = result.ndim - shorter.ndim; i < shorter.ndim; i++, axis++) {
        if (result.dim[axis] == 1)
            result.dim[axis] = shorter.dim[i];
        else if (shorter.dim[i] != 1 && shorter.dim[i] != result.dim[axis])
            return mg_refuse(MG_EVALUE, "shapes %s and %s do not broadcast", mg_shape_str(*shape).text,
                             mg_shape_str(other).text);
    }
    *shape = result;
    return 0;
}

static mg_device *choose_device(const mg_value *in, int count, bool float_result) {
    mg_device *of_floats = NULL, *of_integers = float_result ? mg_default_device : &mg_cpu;
    for (int i = 0; i < count; i++) {
        const mg_tensor *t = in[i].tensor;
        if (t && mg_is_float(t->dtype) && of_floats && of_floats != mg_device_of(t))
            return mg_fail(MG_EVALUE, "one operand is on %s and another on %s", of_floats->name, mg_device_of(t)->name);
        if (t && mg_is_float(t->dtype))
            of_floats = mg_device_of(t);
        else if (t && mg_device_of(t) != &mg_cpu)
            of_integers = mg_device_of(t);
    }
    return of_floats ? of_floats : of_integers;
}

mg_tensor *mg_map(mg_map_op op, const mg_value *in) {
    const int arity = mg_arity(op), skipped = op == MG_WHERE;
    mg_shape shape = MG_SCALAR_SHAPE;
    for (int i = 0; i < arity; i++)
        if (in[i].kind == MG_IS_TENSOR && (!in[i].tensor || broadcast(&shape, in[i].tensor->shape) < 0))
            return NULL;
    if (op == MG_WHERE && in[0].tensor && in[0].tensor->dtype != MG_BOOL)
        return mg_fail(MG_ETYPE, "where: the condition is %s, expected bool", mg_dtype_name(in[0].tensor->dtype));
    mg_dtype dtype = promote(in + skipped, arity - skipped);
    if ((op == MG_AND || op == MG_OR) && dtype != MG_BOOL)
        return mg_fail(MG_ETYPE, "& and | take bool tensors, not %s", mg_dtype_name(dtype));
    if (!mg_is_float(dtype) && ((op >= MG_EXP && op <= MG_COS) || op == MG_DIV || op == MG_POW))
        dtype = MG_F32;
    const bool integer = !mg_is_float(dtype), gives_bool = op >= MG_EQ && op <= MG_OR;
    mg_device *device = choose_device(in, arity, !integer && !gives_bool);
    mg_tensor *out = device ? mg_empty(device, gives_bool ? MG_BOOL : dtype, shape) : NULL;
    if (!out)
        return NULL;
    map_attrs attrs = {.op = op};
    mg_op record = {"elementwise op", map_backward, .saved[3] = reads_result(op) ? out : NULL, MG_ATTRS(attrs)};
    mg_operand operands[3];
    for (int i = 0; i < arity; i++) {
        mg_tensor *t = mg_to_device(in[i].tensor, device);
        if (in[i].tensor && !t)
            return NULL;
        operands[i] = t ? mg_operand_of(t, shape) : (mg_operand){.value = in[i].number};
        attrs.in[i] = in[i];
        record.in[i] = t;
        record.saved[i] = reads_input(op, i) ? t : NULL;
    }
    if (mg_launch_map(device, op, integer, shape, mg_operand_of(out, shape), operands) < 0)
        return NULL;
    return integer || gives_bool || op == MG_FLOOR_DIV ? out : mg_record(out, &record);
}

static int identity_backward(mg_node *n) { return mg_accumulate_grad(n, 0, n->grad[0]); }

static mg_tensor *record_copy(mg_tensor *copy, mg_tensor *x) {
    return !copy || copy == x || !mg_is_float(copy->dtype)
               ? copy
               : mg_record(copy, &(mg_op){"copy", identity_backward, .in = {x}});
}

mg_tensor *mg_cast(mg_tensor *x, mg_dtype dtype) {
    mg_device *device = x ? choose_device(&MG_T(x), 1, mg_is_float(dtype)) : NULL;
    return device ? record_copy(mg_as_dtype(mg_to_device(x, device), dtype), x) : NULL;
}

mg_tensor *mg_move(mg_tensor *x, mg_device *device) { return record_copy(mg_to_device(x, device), x); }
mg_tensor *mg_clone(mg_tensor *x) { return x ? record_copy(mg_copy_as(x, x->dtype), x) : NULL; }
