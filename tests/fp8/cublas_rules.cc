// Asks the simulator's cuBLASLt for one valid FP8 GEMM with one thing changed at a time, and prints those that it runs.
#include <cublasLt.h>

#include <cstdio>

namespace {

constexpr cudaDataType E4M3 = CUDA_R_8F_E4M3, E5M2 = CUDA_R_8F_E5M2, BF16 = CUDA_R_16BF, F16 = CUDA_R_16F,
                       F32 = CUDA_R_32F;
constexpr int32_t VEC = CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F, BLK = CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F;
constexpr int ARRAY_BYTES = 1 << 14;

char *array(int number) {
    static void *memory;
    if (!memory)
        cudaMalloc(&memory, 4 * ARRAY_BYTES);
    return static_cast<char *>(memory) + number * ARRAY_BYTES;
}

struct Gemm {
    cudaDataType a = E4M3, b = E4M3, c = BF16, d = BF16, scale_type = F32;
    cublasComputeType_t compute = CUBLAS_COMPUTE_32F;
    cublasOperation_t op_a = CUBLAS_OP_T, op_b = CUBLAS_OP_N;
    int64_t m = 32, n = 32, k = 32, lda_padding = 0, a_offset = 0;
    const char *a_scale = array(3), *b_scale = array(3), *d_scale = nullptr;
    int32_t a_mode = 0, b_mode = 0, bias = -1;
    int8_t fast = 0;

    void blocks(int32_t of_a, int32_t of_b) { a_mode = of_a, b_mode = of_b; }
    void bf16() { a = b = BF16, a_scale = b_scale = nullptr; }

    bool runs() const {
        cublasLtHandle_t handle;
        cublasLtMatmulDesc_t desc;
        cublasLtMatmulPreference_t preference;
        cublasLtCreate(&handle);
        if (cublasLtMatmulDescCreate(&desc, compute, scale_type))
            return false;
        int refusals = 0, found = 0;
        const auto set = [&](cublasLtMatmulDescAttributes_t name, auto value) {
            refusals += cublasLtMatmulDescSetAttribute(desc, name, &value, sizeof value) != CUBLAS_STATUS_SUCCESS;
        };
        set(CUBLASLT_MATMUL_DESC_TRANSA, op_a), set(CUBLASLT_MATMUL_DESC_TRANSB, op_b);
        set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, a_scale), set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, b_scale);
        set(CUBLASLT_MATMUL_DESC_D_SCALE_POINTER, d_scale);
        fast == 32 ? set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, int32_t(1)) : set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, fast);
        if (a_mode || b_mode)
            set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, a_mode), set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, b_mode);
        if (bias >= 0) {
            set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS), set(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, bias);
            set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, array(3));
        }
        cublasLtMatrixLayout_t of_a, of_b, of_c, of_d;
        cublasLtMatrixLayoutCreate(&of_a, a, op_a ? k : m, op_a ? m : k, (op_a ? k : m) + lda_padding);
        cublasLtMatrixLayoutCreate(&of_b, b, op_b ? n : k, op_b ? k : n, op_b ? n : k);
        cublasLtMatrixLayoutCreate(&of_c, c, m, n, m), cublasLtMatrixLayoutCreate(&of_d, d, m, n, m);
        cublasLtMatmulPreferenceCreate(&preference);
        cublasLtMatmulHeuristicResult_t result;
        const float alpha = 1, beta = 0;
        return !refusals &&
               !cublasLtMatmulAlgoGetHeuristic(handle, desc, of_a, of_b, of_c, of_d, preference, 1, &result, &found) &&
               !cublasLtMatmul(handle, desc, &alpha, array(0) + a_offset, of_a, array(1), of_b, &beta, array(3), of_c,
                               array(2), of_d, &result.algo, array(3), ARRAY_BYTES, nullptr);
    }
};

} // namespace

#define TRY(name, ...)                 \
    if (Gemm g; __VA_ARGS__, g.runs()) \
    puts(name)

int main() {
    TRY("bf16", g.bf16());
    TRY("E4M3 by E4M3", g.a = E4M3);
    TRY("E5M2 by E4M3", g.a = E5M2);
    TRY("E4M3 by E5M2", g.b = E5M2);
    TRY("E5M2 by E5M2", g.a = g.b = E5M2);
    TRY("E4M3 by bf16", g.b = BF16, g.b_scale = nullptr);
    TRY("no scales", g.a_scale = g.b_scale = nullptr);
    TRY("a scale on a bf16 A", g.bf16(), g.a_scale = array(3));
    TRY("a scale on a bf16 B", g.bf16(), g.b_scale = array(3));
    TRY("a scale on a bf16 D", g.d_scale = array(3));
    TRY("16-bit arithmetic", g.compute = CUBLAS_COMPUTE_16F);
    TRY("a 16-bit scale type", g.scale_type = F16);
    TRY("NN", g.op_a = CUBLAS_OP_N);
    TRY("TT", g.op_b = CUBLAS_OP_T);
    TRY("NT", g.op_a = CUBLAS_OP_N, g.op_b = CUBLAS_OP_T);
    TRY("any n", g.n = 7);
    TRY("m of 8", g.m = 24);
    TRY("m of 4", g.m = 28);
    TRY("k of 8", g.k = 24);
    TRY("an unaligned leading dimension", g.lda_padding = 8);
    TRY("an unaligned pointer", g.a_offset = 8);
    TRY("fp32 output", g.c = g.d = F32);
    TRY("C and D of two types", g.d = F32);
    TRY("an FP8 C", g.c = g.d = E4M3);
    TRY("bf16 bias into fp32", g.c = g.d = F32, g.bias = BF16);
    TRY("fp16 bias into fp16", g.c = g.d = F16, g.bias = F16);
    TRY("fp32 bias into fp32", g.c = g.d = F32, g.bias = F32);
    TRY("fp16 bias into bf16", g.bias = F16);
    TRY("fast accumulation", g.fast = 1);
    TRY("fast accumulation in bf16", g.bf16(), g.fast = 1);
    TRY("fast accumulation as an int32", g.fast = 32);
    TRY("1-D by 1-D", g.blocks(VEC, VEC));
    TRY("2-D by 1-D", g.blocks(BLK, VEC));
    TRY("1-D by 2-D", g.blocks(VEC, BLK));
    TRY("2-D by 2-D", g.blocks(BLK, BLK));
    TRY("blocks by a scalar", g.blocks(VEC, 0));
    TRY("blocks with n of 2", g.blocks(BLK, VEC), g.n = 30);
    TRY("blocks with unaligned scales", g.blocks(BLK, VEC), g.b_scale += 4);
    TRY("blocks without scales", g.blocks(BLK, VEC), g.b_scale = nullptr);
    TRY("blocks with fast accumulation", g.blocks(BLK, VEC), g.fast = 1);
    TRY("blocks into FP8", g.blocks(BLK, VEC), g.d = E4M3);
    TRY("blocks of bf16", g.bf16(), g.blocks(VEC, VEC));
    TRY("MXFP8", g.blocks(CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0, CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0));
}
