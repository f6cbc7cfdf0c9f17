/* Preloaded before OpenBLAS in the tuned peer. OpenBLAS 0.3.34's own batched GEMM crashes on small matrices, and
 * torch.bmm calls it. Inside an OpenMP loop, each GEMM runs on one thread. */

void cblas_sgemm(int layout, int trans_a, int trans_b, int m, int n, int k, float alpha, const float *a, int lda,
                 const float *b, int ldb, float beta, float *c, int ldc);

void cblas_sgemm_batch(int layout, const int *trans_a, const int *trans_b, const int *m, const int *n, const int *k,
                       const float *alpha, const float **a, const int *lda, const float **b, const int *ldb,
                       const float *beta, float **c, const int *ldc, int groups, const int *sizes) {
    for (int g = 0, first = 0; g < groups; first += sizes[g++]) {
#pragma omp parallel for if (sizes[g] > 1)
        for (int i = first; i < first + sizes[g]; i++)
            cblas_sgemm(layout, trans_a[g], trans_b[g], m[g], n[g], k[g], alpha[g], a[i], lda[g], b[i], ldb[g], beta[g],
                        c[i], ldc[g]);
    }
}
