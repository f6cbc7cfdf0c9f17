/* Elementwise ops over strided operands, one chunk of the last axis at a time; and random fills. */
#include "cpu.h"
#include "kernels/scalar.h"

enum { CHUNK = 512, CHUNKS_PER_TASK = TASK_ELEMENTS / CHUNK };

typedef struct {
    int64_t index[MG_MAX_DIMS], length;
} chunk;

static char *start_of(const mg_map_args *a, const mg_operand *operand, const chunk *p) {
    int64_t offset = 0;
    for (int axis = 0; axis < a->ndim; axis++)
        offset += p->index[axis] * operand->stride[axis];
    return at(operand->dtype, operand->data, offset);
}

static void copy_strided(char *to, int64_t to_stride, const char *from, int64_t from_stride, int64_t n, int64_t size) {
#define COPY(bytes)                 \
    for (int64_t i = 0; i < n; i++) \
    memcpy(to + i * to_stride * (bytes), from + i * from_stride * (bytes), bytes)
    if (size == 4)
        COPY(4);
    else if (size == 2)
        COPY(2);
    else if (size == 8)
        COPY(8);
    else
        COPY(1);
}

/* Returns the chunk's elements contiguously, in their own dtype. */
static const void *contiguous(const mg_map_args *a, const mg_operand *in, const chunk *p, void *buffer) {
    const int64_t stride = in->stride[a->ndim - 1];
    if (stride == 1)
        return start_of(a, in, p);
    copy_strided(buffer, 1, start_of(a, in, p), stride, p->length, mg_dtype_size(in->dtype));
    return buffer;
}

#define CASE(op)                                                                                              \
    case op:                                                                                                  \
        _Pragma("omp simd") for (int64_t i = 0; i < n; i++) result[i] = mg_apply_float(op, x[i], y[i], z[i]); \
        break;

static void compute_floats(const mg_map_args *a, const chunk *p, void *out) {
    float buffers[4][CHUNK];
    int64_t packed[3][CHUNK];
    const float *in[3];
    const int64_t n = p->length;
    for (int k = 0; k < 3; k++) {
        const bool used = k < mg_arity(a->op);
        in[k] = !used           ? in[0]
                : a->in[k].data ? to_fp32(a->in[k].dtype, contiguous(a, &a->in[k], p, packed[k]), n, buffers[k])
                                : buffers[k];
        for (int64_t i = 0; used && !a->in[k].data && i < n; i++)
            buffers[k][i] = (float)a->in[k].value;
    }
    const float *x = in[0], *y = in[1], *z = in[2];
    float *result = staging(a->out.dtype, out, buffers[3]);
    switch (a->op) { /* the cheap ops get a vectorized loop each */
        CASE(MG_COPY)
        CASE(MG_ADD)
        CASE(MG_SUB)
        CASE(MG_MUL)
        CASE(MG_DIV)
        CASE(MG_WHERE)
        CASE(MG_MAXIMUM)
    default:
        for (int64_t i = 0; i < n; i++)
            result[i] = mg_apply_float(a->op, x[i], y[i], z[i]);
    }
    from_fp32(a->out.dtype, out, result, n);
}

static void compute_integers(const mg_map_args *a, const chunk *p, void *out) {
    int64_t in[3][CHUNK], packed[CHUNK];
    const int arity = mg_arity(a->op);
    for (int k = 0; k < arity; k++) {
        const void *from = a->in[k].data ? contiguous(a, &a->in[k], p, packed) : NULL;
        for (int64_t i = 0; i < p->length; i++)
            in[k][i] = from ? mg_load_integer(a->in[k].dtype, from, i) : mg_to_integer(a->in[k].value);
    }
    for (int64_t i = 0; i < p->length; i++)
        mg_store_integer(a->out.dtype, out, i,
                         mg_apply_integer(a->op, in[0][i], arity > 1 ? in[1][i] : 0, arity > 2 ? in[2][i] : 0));
}

static int64_t chunk_count(const mg_map_args *a) {
    int64_t count = mg_ceil_div(a->shape[a->ndim - 1], CHUNK);
    for (int axis = 0; axis < a->ndim - 1; axis++)
        count *= a->shape[axis];
    return count;
}

static void map_task(const void *context, int64_t task, float *workspace) {
    (void)workspace;
    const mg_map_args *a = context;
    const int last = a->ndim - 1;
    const int64_t per_row = mg_ceil_div(a->shape[last], CHUNK),
                  end = mg_min((task + 1) * CHUNKS_PER_TASK, chunk_count(a));
    for (int64_t number = task * CHUNKS_PER_TASK; number < end; number++) {
        chunk p = {0};
        p.index[last] = number % per_row * CHUNK;
        p.length = mg_min(CHUNK, a->shape[last] - p.index[last]);
        for (int64_t axis = last - 1, row = number / per_row; axis >= 0; row /= a->shape[axis--])
            p.index[axis] = row % a->shape[axis];
        int64_t packed[CHUNK];
        char *out = start_of(a, &a->out, &p);
        const int64_t stride = a->out.stride[last];
        (a->integer ? compute_integers : compute_floats)(a, &p, stride == 1 ? out : (char *)packed);
        if (stride != 1)
            copy_strided(out, stride, (char *)packed, 1, p.length, mg_dtype_size(a->out.dtype));
    }
}

int cpu_map(const mg_map_args *a) { return parallel_for(mg_ceil_div(chunk_count(a), CHUNKS_PER_TASK), 0, map_task, a); }

static void random_task(const void *context, int64_t task, float *workspace) {
    (void)workspace;
    const mg_random_args *a = context;
    for (int64_t i = task * TASK_ELEMENTS; i < mg_min((task + 1) * TASK_ELEMENTS, a->n); i++)
        a->out[i] = a->shift + a->scale * (a->normal ? mg_normal(a->key, i) : mg_uniform(a->key, i));
}

int cpu_random_fill(const mg_random_args *a) {
    return parallel_for(mg_ceil_div(a->n, TASK_ELEMENTS), 0, random_task, a);
}
