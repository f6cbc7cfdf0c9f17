/* The types and helpers that every kernel header uses. It compiles as C, C++ and CUDA. */
#pragma once
#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __CUDACC__
#define MG_INLINE static __host__ __device__ __forceinline__
#else
#define MG_INLINE static inline __attribute__((always_inline, unused))
#endif

/* An enum that Python uses too is written as a list macro. This makes the C enum from the list, and
 * csrc/python/enums.c the IntEnum. */
#define MG_ENUM_MEMBER(name) name,

enum { MG_MAX_DIMS = 6, MG_ALIGNMENT = 256, MG_MAX_HEAD_SIZE = 1024 };

/* Only the kernels of fp8.h read FP8 values. To the others they are bytes, and Python never sees them. */
typedef enum { MG_F32, MG_BF16, MG_F16, MG_I64, MG_I32, MG_BOOL, MG_E4M3, MG_E5M2 } mg_dtype;

MG_INLINE bool mg_is_float(mg_dtype dtype) { return dtype <= MG_F16; }
MG_INLINE bool mg_is_fp8(mg_dtype dtype) { return dtype >= MG_E4M3; }
MG_INLINE int64_t mg_dtype_size(mg_dtype dtype) {
    return dtype == MG_I64 ? 8 : dtype >= MG_BOOL ? 1 : dtype == MG_BF16 || dtype == MG_F16 ? 2 : 4;
}
MG_INLINE int64_t mg_min(int64_t a, int64_t b) { return a < b ? a : b; }
MG_INLINE int64_t mg_max(int64_t a, int64_t b) { return a > b ? a : b; }
MG_INLINE int64_t mg_ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
MG_INLINE int64_t mg_round_up(int64_t a, int64_t b) { return mg_ceil_div(a, b) * b; }

/* ---- Costs, for the profiler ---- */

/* The least work that a kernel call needs: the FLOPs of its GEMMs, and the bytes of its large operands, each read or
 * written once. */
typedef struct {
    const char *name; /* the kernel's row in a profile */
    double flops, bytes;
    int64_t shape[3]; /* the sizes that distinguish one call from another, then zeros */
} mg_kernel_cost;

#define MG_COST static inline __attribute__((unused)) mg_kernel_cost

MG_INLINE double mg_bytes_of(mg_dtype dtype, int64_t count) { return (double)mg_dtype_size(dtype) * (double)count; }

/* The cost of a kernel that makes `passes` reads or writes of a [rows, cols] matrix. */
MG_COST mg_memory_bound(const char *name, int passes, mg_dtype dtype, int64_t rows, int64_t cols) {
    const mg_kernel_cost cost = {name, 0, passes * mg_bytes_of(dtype, rows * cols), {rows, cols}};
    return cost;
}
