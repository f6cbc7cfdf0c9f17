// The inline PTX behind wgmma_ss and wgmma_rs (nvcc only; include ptx.cuh). PTX wants every accumulator register
// spelled out, so macros build the operand lists. Another N is one more PTX_DEFINE_WGMMA line.
#pragma once
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstdint>
#include <type_traits>

namespace ptx::detail {

// Keeps the compiler from moving reads or writes of these registers across the adjacent volatile asm.
__device__ __forceinline__ void pin(float &r) { asm volatile("" : "+f"(r)::"memory"); }
__device__ __forceinline__ void pin(uint32_t &r) { asm volatile("" : "+r"(r)::"memory"); }
template <class T, int N> __device__ __forceinline__ void pin(T (&array)[N]) {
#pragma unroll
    for (int i = 0; i < N; ++i)
        pin(array[i]);
}

template <int N> struct Wgmma;

// clang-format off
#define PTX_TEN(t) ",%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9"
#define PTX_NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define PTX_NAMES_32 PTX_NAMES_16 ",%16,%17,%18,%19" PTX_TEN(2) ",%30,%31"
#define PTX_NAMES_48 PTX_NAMES_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define PTX_NAMES_64 PTX_NAMES_48 ",%48,%49" PTX_TEN(5) ",%60,%61,%62,%63"
#define PTX_NAMES_96 PTX_NAMES_64 ",%64,%65,%66,%67,%68,%69" PTX_TEN(7) PTX_TEN(8) ",%90,%91,%92,%93,%94,%95"
#define PTX_NAMES_128 PTX_NAMES_96 ",%96,%97,%98,%99" PTX_TEN(10) PTX_TEN(11) ",%120,%121,%122,%123,%124,%125,%126,%127"

#define PTX_FOUR(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define PTX_SIXTEEN(i) PTX_FOUR(i), PTX_FOUR(i + 4), PTX_FOUR(i + 8), PTX_FOUR(i + 12)
#define PTX_BIND_16 PTX_SIXTEEN(0)
#define PTX_BIND_32 PTX_BIND_16, PTX_SIXTEEN(16)
#define PTX_BIND_48 PTX_BIND_32, PTX_SIXTEEN(32)
#define PTX_BIND_64 PTX_BIND_48, PTX_SIXTEEN(48)
#define PTX_BIND_96 PTX_BIND_64, PTX_SIXTEEN(64), PTX_SIXTEEN(80)
#define PTX_BIND_128 PTX_BIND_96, PTX_SIXTEEN(96), PTX_SIXTEEN(112)

// Input number R, the first after the accumulators, is always the accumulate flag.
#define PTX_WGMMA(N, R, types, operands, ...)                                                             \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #R ", 0; wgmma.mma_async.sync.aligned.m64n" #N types    \
               " {" PTX_NAMES_##R "}, " operands "; }" : PTX_BIND_##R : "r"(int{accumulate}), __VA_ARGS__ : "memory")
#define PTX_WGMMA_OF_T(N, R, operands, majors, ...)                                                       \
  if constexpr (std::is_same_v<T, __nv_bfloat16>)                                                         \
    PTX_WGMMA(N, R, "k16.f32.bf16.bf16", operands ", p, 1, 1, " majors, __VA_ARGS__);                     \
  else if constexpr (std::is_same_v<T, __half>)                                                           \
    PTX_WGMMA(N, R, "k16.f32.f16.f16", operands ", p, 1, 1, " majors, __VA_ARGS__);                       \
  else if constexpr (std::is_same_v<T, __nv_fp8_e5m2>)                                                    \
    PTX_WGMMA(N, R, "k32.f32.e5m2.e4m3", operands ", p, 1, 1", __VA_ARGS__);                              \
  else                                                                                                    \
    PTX_WGMMA(N, R, "k32.f32.e4m3.e4m3", operands ", p, 1, 1", __VA_ARGS__)
#define PTX_DEFINE_WGMMA(N, R, i1, i2, i3, i4, i5, i6)                                                    \
  template <> struct Wgmma<N> {                                                                           \
    template <class T, int MnMajorA, int MnMajorB>                                                        \
    static __device__ __forceinline__ void ss(float (&d)[R], uint64_t a, uint64_t b, bool accumulate) {   \
      PTX_WGMMA_OF_T(N, R, "%" #i1 ", %" #i2, "%" #i3 ", %" #i4, "l"(a), "l"(b), "n"(MnMajorA), "n"(MnMajorB)); \
    }                                                                                                     \
    template <class T, int MnMajorB>                                                                      \
    static __device__ __forceinline__ void rs(float (&d)[R], const uint32_t (&a)[4], uint64_t b, bool accumulate) { \
      PTX_WGMMA_OF_T(N, R, "{%" #i1 ",%" #i2 ",%" #i3 ",%" #i4 "}, %" #i5, "%" #i6,                       \
                     "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(MnMajorB));                  \
    }                                                                                                     \
  }
// clang-format on

PTX_DEFINE_WGMMA(32, 16, 17, 18, 19, 20, 21, 22);
PTX_DEFINE_WGMMA(64, 32, 33, 34, 35, 36, 37, 38);
PTX_DEFINE_WGMMA(96, 48, 49, 50, 51, 52, 53, 54);
PTX_DEFINE_WGMMA(128, 64, 65, 66, 67, 68, 69, 70);
PTX_DEFINE_WGMMA(192, 96, 97, 98, 99, 100, 101, 102);
PTX_DEFINE_WGMMA(256, 128, 129, 130, 131, 132, 133, 134);

} // namespace ptx::detail
