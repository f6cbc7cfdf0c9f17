// Hopper instructions for kernels. Each wrapper has two bodies under one signature: inline PTX for nvcc (sm_90a)
// and a call into the simulator for g++. Shuffles, votes and atomics keep their CUDA names.
// The layouts of fragments and descriptors are in tests/cudasim/README.md.
#pragma once
// clang-format off
#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <type_traits>

// LAUNCH(kernel, grid, block, dynamic_smem_bytes, stream, args...). Spell out a kernel's template arguments, in
// parentheses if they contain a comma: LAUNCH((gemm<bf16, 64>), ...).
#ifdef __CUDACC__
#include "wgmma_asm.cuh"
#define LAUNCH(kernel, grid, block, smem, stream, ...) kernel<<<grid, block, smem, stream>>>(__VA_ARGS__)
#define PTX_GPU(...) __VA_ARGS__
#define PTX_SIM(...)
#else
#define LAUNCH(kernel, grid, block, smem, stream, ...) \
  cudasim::bind(#kernel, kernel, grid, block, smem, stream)(__VA_ARGS__)
#define PTX_GPU(...)
#define PTX_SIM(...) __VA_ARGS__
#endif
#define PTX_ASM(...) PTX_GPU(asm volatile(__VA_ARGS__))
#define PTX_FN __device__ __forceinline__

namespace ptx {

using bf16 = __nv_bfloat16;
using fp16 = __half;
using e4m3 = __nv_fp8_e4m3;
using e5m2 = __nv_fp8_e5m2;
template <class T> constexpr bool is_bf16 = std::is_same_v<T, bf16>;
template <class T> constexpr bool is_16_bit_float = is_bf16<T> || std::is_same_v<T, fp16>;

// ---- Shared memory ----

// The block's dynamic shared memory, aligned to 1024 bytes.
template <class T = char> PTX_FN T* dynamic_smem() {
  PTX_GPU(extern __shared__ __align__(1024) char ptx_dynamic_smem[]; return reinterpret_cast<T*>(ptx_dynamic_smem));
  PTX_SIM(return static_cast<T*>(cudasim::dynamic_shared()));
}
PTX_FN uint32_t smem_address(const void* p) { return static_cast<uint32_t>(__cvta_generic_to_shared(p)); }

enum class Swizzle { None, B32, B64, B128 };  // numbered like CUtensorMapSwizzle

// Where TMA and wgmma keep byte `offset` of a tile that starts on a 1024-byte boundary.
__host__ PTX_FN constexpr uint32_t swizzled(Swizzle mode, uint32_t offset) {
  return offset ^ ((offset >> 7 & ((1u << static_cast<int>(mode)) - 1)) << 4);
}

// ---- Arithmetic ----

PTX_FN float ex2_approx(float x) {  // flushes subnormal results to zero
  PTX_GPU(asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x);
  PTX_SIM(return x < -126.f ? 0.f : exp2f(x));
}
PTX_FN float tanh_approx(float x) {
  PTX_GPU(asm("tanh.approx.f32 %0, %0;" : "+f"(x)); return x);
  PTX_SIM(return tanhf(x));
}
// Rounds two floats to nearest even and packs them; `lo` is the one at the lower address.
template <class T> PTX_FN uint32_t pack(float lo, float hi) {
  static_assert(is_16_bit_float<T>);
  uint32_t pair;
  PTX_GPU(if constexpr (is_bf16<T>) asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(lo), "f"(hi));
          else asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(lo), "f"(hi)));
  PTX_SIM(pair = T(lo).bits | uint32_t{T(hi).bits} << 16);
  return pair;
}
template <class T> PTX_FN float2 unpack(uint32_t pair) {
  static_assert(is_16_bit_float<T>);
  if constexpr (is_bf16<T>) return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  return {__half2float(__ushort_as_half(pair & 0xffff)), __half2float(__ushort_as_half(pair >> 16))};
}

// ---- Warp-level matrices: all 32 lanes call these together ----

// Moves N = 1, 2 or 4 matrices of 8x8 16-bit values. Lane 8i + r gives the address of row r of matrix i.
#define PTX_MATRIX_OP(op, shape, ...)                                                                 \
  if constexpr (Transpose) asm volatile(op ".sync.aligned.m8n8.trans.shared.b16." shape __VA_ARGS__); \
  else asm volatile(op ".sync.aligned.m8n8.shared.b16." shape __VA_ARGS__)
template <bool Transpose = false, int N> PTX_FN void ldmatrix(uint32_t (&r)[N], const void* row) {
  static_assert(N == 1 || N == 2 || N == 4);
#ifdef __CUDACC__
  const uint32_t at = smem_address(row);
  if constexpr (N == 1) {
    PTX_MATRIX_OP("ldmatrix", "x1 {%0}, [%1];", : "=r"(r[0]) : "r"(at) : "memory");
  } else if constexpr (N == 2) {
    PTX_MATRIX_OP("ldmatrix", "x2 {%0,%1}, [%2];", : "=r"(r[0]), "=r"(r[1]) : "r"(at) : "memory");
  } else {
    PTX_MATRIX_OP("ldmatrix", "x4 {%0,%1,%2,%3}, [%4];",
                  : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(at) : "memory");
  }
#endif
  PTX_SIM(cudasim::ldmatrix(r, N, Transpose, row));
}
template <bool Transpose = false, int N> PTX_FN void stmatrix(void* row, const uint32_t (&r)[N]) {
  static_assert(N == 1 || N == 2 || N == 4);
#ifdef __CUDACC__
  const uint32_t at = smem_address(row);
  if constexpr (N == 1) {
    PTX_MATRIX_OP("stmatrix", "x1 [%0], {%1};", :: "r"(at), "r"(r[0]) : "memory");
  } else if constexpr (N == 2) {
    PTX_MATRIX_OP("stmatrix", "x2 [%0], {%1,%2};", :: "r"(at), "r"(r[0]), "r"(r[1]) : "memory");
  } else {
    PTX_MATRIX_OP("stmatrix", "x4 [%0], {%1,%2,%3,%4};",
                  :: "r"(at), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]) : "memory");
  }
#endif
  PTX_SIM(cudasim::stmatrix(r, N, Transpose, row));
}

// d[16x8] += a[16x16] * b[16x8].
#define PTX_MMA(type)                                                       \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
               ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])             \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
template <class T> PTX_FN void mma_m16n8k16(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  static_assert(is_16_bit_float<T>);
  PTX_GPU(if constexpr (is_bf16<T>) PTX_MMA("bf16"); else PTX_MMA("f16"));
  PTX_SIM(cudasim::mma(T::format, d, a, b0, b1));
}

// ---- cp.async: a thread waits for its own copies; a barrier then makes them visible to the others ----

// Copies `valid_bytes` from global to shared memory and fills the rest of the `Bytes` with zeros.
template <int Bytes = 16> PTX_FN void cp_async(void* smem, const void* global, int valid_bytes = Bytes) {
  static_assert(Bytes == 4 || Bytes == 8 || Bytes == 16);
#define PTX_CP_ASYNC(cache)                                           \
  asm volatile("cp.async." cache ".shared.global [%0], [%1], %2, %3;" \
               :: "r"(smem_address(smem)), "l"(global), "n"(Bytes), "r"(valid_bytes) : "memory")
  PTX_GPU(if constexpr (Bytes == 16) PTX_CP_ASYNC("cg"); else PTX_CP_ASYNC("ca"));
  PTX_SIM(cudasim::cp_async(smem, global, Bytes, valid_bytes));
}
PTX_FN void cp_async_commit() {
  PTX_ASM("cp.async.commit_group;" ::: "memory");
  PTX_SIM(cudasim::cp_async_commit());
}
// Like every wait<Pending> below: returns when at most the `Pending` newest committed groups are unfinished.
template <int Pending> PTX_FN void cp_async_wait() {
  PTX_ASM("cp.async.wait_group %0;" :: "n"(Pending) : "memory");
  PTX_SIM(cudasim::cp_async_wait(Pending));
}

// ---- Warp specialization ----

// True in one lane of a converged warp.
PTX_FN bool elect_one() {
  uint32_t elected;
  PTX_ASM("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  PTX_SIM(elected = __ffs(__ballot_sync(~0u, true)) - 1 == cudasim::lane());
  return elected;
}
// Named barriers 1 to 15 (0 is __syncthreads). Whole warps take part; `threads` counts those that sync or arrive.
PTX_FN void barrier_sync(int id, int threads) {
  PTX_ASM("bar.sync %0, %1;" :: "r"(id), "r"(threads) : "memory");
  PTX_SIM(cudasim::named_barrier(id, threads, /*wait=*/true));
}
PTX_FN void barrier_arrive(int id, int threads) {
  PTX_ASM("bar.arrive %0, %1;" :: "r"(id), "r"(threads) : "memory");
  PTX_SIM(cudasim::named_barrier(id, threads, /*wait=*/false));
}
// A whole warpgroup gives registers back, or waits to take more. The kernel needs __launch_bounds__(threads, 1).
template <int Registers> PTX_FN void setmaxnreg_dec() {
  PTX_ASM("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(Registers));
  PTX_SIM(cudasim::setmaxnreg(Registers, /*increase=*/false));
}
template <int Registers> PTX_FN void setmaxnreg_inc() {
  PTX_ASM("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(Registers));
  PTX_SIM(cudasim::setmaxnreg(Registers, /*increase=*/true));
}
// Makes this thread's shared-memory stores visible to TMA and wgmma. Goes after the stores and before the barrier.
PTX_FN void fence_proxy_async() {
  PTX_ASM("fence.proxy.async.shared::cta;" ::: "memory");
  PTX_SIM(cudasim::fence_proxy_async());
}
// Orders this thread's bulk copies in global memory with a counter that other blocks use. Goes after the acquire and
// before the copy, and again after bulk_wait and before the release.
PTX_FN void fence_proxy_async_global() {
  PTX_ASM("fence.proxy.async.global;" ::: "memory");
  PTX_SIM(cudasim::fence_proxy_async_global());
}

// ---- mbarrier: a phase ends when all its arrivals and all its expected bytes have come ----

// Follow with fence_proxy_async() and __syncthreads().
PTX_FN void mbarrier_init(uint64_t* bar, int arrivals) {
  PTX_ASM("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(smem_address(bar)), "r"(arrivals) : "memory");
  PTX_SIM(cudasim::mbarrier_init(bar, arrivals));
}
PTX_FN void mbarrier_arrive(uint64_t* bar) {
  PTX_ASM("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(smem_address(bar)) : "memory");
  PTX_SIM(cudasim::mbarrier_update(bar, 1, 0));
}
PTX_FN void mbarrier_expect_tx(uint64_t* bar, int bytes) {
  PTX_ASM("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" :: "r"(smem_address(bar)), "r"(bytes) : "memory");
  PTX_SIM(cudasim::mbarrier_update(bar, 0, bytes));
}
PTX_FN void mbarrier_arrive_expect_tx(uint64_t* bar, int bytes) {
  PTX_ASM("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(smem_address(bar)), "r"(bytes) : "memory");
  PTX_SIM(cudasim::mbarrier_update(bar, 1, bytes));
}
// Arrives once all of this thread's earlier cp.async copies have finished, without waiting for them.
PTX_FN void cp_async_arrive(uint64_t* bar) {
  PTX_ASM("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" :: "r"(smem_address(bar)) : "memory");
  PTX_SIM(cudasim::cp_async_arrive(bar));
}
// Has the phase of this parity ended? The first phase has parity 0, so a new barrier answers yes for parity 1.
PTX_FN bool mbarrier_try_wait(uint64_t* bar, int parity) {
  uint32_t ended;
  PTX_ASM("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
          : "=r"(ended) : "r"(smem_address(bar)), "r"(parity) : "memory");
  PTX_SIM(ended = cudasim::mbarrier_try_wait(bar, parity));
  return ended;
}
PTX_FN void mbarrier_wait(uint64_t* bar, int parity) {
  PTX_ASM("{ .reg .pred p; RETRY: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra RETRY; }"
          :: "r"(smem_address(bar)), "r"(parity) : "memory");
  PTX_SIM(cudasim::mbarrier_wait(bar, parity));
}

// ---- TMA: one thread issues each copy. Pass a map as `const __grid_constant__ CUtensorMap` ----

// Coordinates count elements, innermost first; the innermost must fall on a multiple of 16 bytes.
#define PTX_TMA(op, before, after, ...)                                                         \
  if constexpr (Rank == 2) PTX_TMA_RANK(op ".2d" before "[%0, {%2,%3}]" after, __VA_ARGS__);    \
  if constexpr (Rank == 3) PTX_TMA_RANK(op ".3d" before "[%0, {%2,%3,%4}]" after, __VA_ARGS__); \
  if constexpr (Rank == 4) PTX_TMA_RANK(op ".4d" before "[%0, {%2,%3,%4,%5}]" after, __VA_ARGS__)
#define PTX_TMA_RANK(text, bar_address)                                                               \
  asm volatile(text :: "l"(&map), "r"(smem_address(smem)), "r"(at[0]), "r"(at[1]), "r"(at[2 % Rank]), \
               "r"(at[3 % Rank]), "r"(bar_address) : "memory")
// Loads a box, with zeros outside the tensor, and counts the whole box's bytes on `bar`.
template <int Rank> PTX_FN void tma_load(void* smem, const CUtensorMap& map, const int (&at)[Rank], uint64_t* bar) {
  static_assert(Rank >= 2 && Rank <= 4);
  PTX_GPU(PTX_TMA("cp.async.bulk.tensor", ".shared::cluster.global.mbarrier::complete_tx::bytes [%1], ", ", [%6];",
                  smem_address(bar)));
  PTX_SIM(cudasim::tma_load(smem, map, at, Rank, bar));
}
// Stores a box and joins the open bulk group. No coordinate may be negative. The box is clipped to the tensor, but
// rows only to the next multiple of 16 bytes.
template <int Rank> PTX_FN void tma_store(const CUtensorMap& map, const int (&at)[Rank], const void* smem) {
  static_assert(Rank >= 2 && Rank <= 4);
  PTX_GPU(PTX_TMA("cp.async.bulk.tensor", ".global.shared::cta.bulk_group ", ", [%1];", 0));
  PTX_SIM(cudasim::tma_store(map, at, Rank, smem, /*add=*/false));
}
// Like tma_store, but adds atomically to an fp32 tensor.
template <int Rank> PTX_FN void tma_reduce_add(const CUtensorMap& map, const int (&at)[Rank], const void* smem) {
  static_assert(Rank >= 2 && Rank <= 4);
  PTX_GPU(PTX_TMA("cp.reduce.async.bulk.tensor", ".global.shared::cta.add.bulk_group ", ", [%1];", 0));
  PTX_SIM(cudasim::tma_store(map, at, Rank, smem, /*add=*/true));
}
// The same three for contiguous bytes, without a map. Addresses and sizes are multiples of 16.
PTX_FN void bulk_load(void* smem, const void* global, int bytes, uint64_t* bar) {
  PTX_ASM("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
          :: "r"(smem_address(smem)), "l"(global), "r"(bytes), "r"(smem_address(bar)) : "memory");
  PTX_SIM(cudasim::bulk_load(smem, global, bytes, bar));
}
PTX_FN void bulk_store(void* global, const void* smem, int bytes) {
  PTX_ASM("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
          :: "l"(global), "r"(smem_address(smem)), "r"(bytes) : "memory");
  PTX_SIM(cudasim::bulk_store(global, smem, bytes, /*add=*/false));
}
PTX_FN void bulk_reduce_add(float* global, const float* smem, int bytes) {
  PTX_ASM("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
          :: "l"(global), "r"(smem_address(smem)), "r"(bytes) : "memory");
  PTX_SIM(cudasim::bulk_store(global, smem, bytes, /*add=*/true));
}
PTX_FN void bulk_commit() {
  PTX_ASM("cp.async.bulk.commit_group;" ::: "memory");
  PTX_SIM(cudasim::bulk_commit());
}
// The stores have read their source: enough to reuse the shared memory or to end the block.
template <int Pending> PTX_FN void bulk_wait_read() {
  PTX_ASM("cp.async.bulk.wait_group.read %0;" :: "n"(Pending) : "memory");
  PTX_SIM(cudasim::bulk_wait_read(Pending));
}
// The stores have also reached global memory.
template <int Pending> PTX_FN void bulk_wait() {
  PTX_ASM("cp.async.bulk.wait_group %0;" :: "n"(Pending) : "memory");
  PTX_SIM(cudasim::bulk_wait(Pending));
}

// ---- wgmma: the 128 threads of a warpgroup call these together ----

enum class Major { K, MN };  // which dimension of an operand is contiguous in shared memory

// Describes an operand in shared memory. README.md says what the two byte strides mean for each layout.
PTX_FN uint64_t smem_descriptor(const void* start, Swizzle mode, uint32_t leading_bytes, uint32_t stride_bytes) {
  const uint32_t address = smem_address(start);
  uint32_t high = stride_bytes >> 4 | (4u - static_cast<uint32_t>(mode)) << 30;
  PTX_SIM(high |= address >> 18 << 20);  // simulated static shared memory lies past 256 KB; these bits are spare
  return uint64_t{high} << 32 | (leading_bytes >> 4) << 16 | (address & 0x3ffff) >> 4;
}
// Moves a descriptor's start by a multiple of 16 bytes.
PTX_FN uint64_t advance_descriptor(uint64_t descriptor, uint32_t bytes) {
  return (descriptor & 0xffffffff00000000) | (static_cast<uint32_t>(descriptor) + (bytes >> 4));
}

// d[64xN] = a[64xK] * b[KxN] + (accumulate ? d : 0), with N = 2R in {32, 64, 96, 128, 192, 256}.
// K is 16 for bf16 and fp16, and 32 for FP8, whose operands must be K-major. If T is e5m2, b is still e4m3.
template <class T, Major A = Major::K, Major B = Major::K, int R>
PTX_FN void wgmma_ss(float (&d)[R], uint64_t a, uint64_t b, bool accumulate = true) {
  static_assert(is_16_bit_float<T> || (sizeof(T) == 1 && A == Major::K && B == Major::K));
  PTX_GPU(detail::Wgmma<2 * R>::template ss<T, A == Major::MN, B == Major::MN>(d, a, b, accumulate));
  PTX_SIM(cudasim::wgmma({T::format, 2 * R, accumulate, false, A == Major::MN, B == Major::MN, a, b}, d, nullptr));
}
// The same with A in registers, which must keep their values until the wait.
template <class T, Major B = Major::K, int R>
PTX_FN void wgmma_rs(float (&d)[R], const uint32_t (&a)[4], uint64_t b, bool accumulate = true) {
  static_assert(is_16_bit_float<T> || (sizeof(T) == 1 && B == Major::K));
  PTX_GPU(detail::Wgmma<2 * R>::template rs<T, B == Major::MN>(d, a, b, accumulate));
  PTX_SIM(cudasim::wgmma({T::format, 2 * R, accumulate, true, false, B == Major::MN, 0, b}, d, a));
}
// Opens a batch of wgmmas. Name its accumulators and A fragments (arrays of any rank), so that the compiler
// finishes writing them first.
template <class... Arrays> PTX_FN void wgmma_fence([[maybe_unused]] Arrays&... registers) {
  PTX_GPU((detail::pin(registers), ...));
  PTX_ASM("wgmma.fence.sync.aligned;" ::: "memory");
  PTX_SIM(cudasim::wgmma_fence());
}
PTX_FN void wgmma_commit() {
  PTX_ASM("wgmma.commit_group.sync.aligned;" ::: "memory");
  PTX_SIM(cudasim::wgmma_commit());
}
// Name the accumulators that this wait completes, so that the compiler cannot read them before it.
template <int Pending, class... Arrays> PTX_FN void wgmma_wait(Arrays&... accumulators) {
  PTX_ASM("wgmma.wait_group.sync.aligned %0;" :: "n"(Pending) : "memory");
  PTX_GPU((detail::pin(accumulators), ...));
  PTX_SIM(cudasim::wgmma_wait(Pending, {{&accumulators, sizeof accumulators}...}));
}

}  // namespace ptx
