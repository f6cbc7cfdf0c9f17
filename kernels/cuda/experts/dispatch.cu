// Chooses the grouped GEMM's kernel.
#include "experts.cuh"

int cuda_grouped_gemm(const mg_grouped_gemm_args *a) { return experts::run_plain(*a); }
int cuda_grouped_wgrad(const mg_grouped_wgrad_args *a) { return experts::run_plain(*a); }
