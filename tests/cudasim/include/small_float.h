// The 16-bit float types and their pairs, shared by cuda_bf16.h and cuda_fp16.h.
#pragma once
#include "cuda_runtime.h"

namespace cudasim {

template <Format F> struct Float16 {
    static constexpr Format format = F;
    uint16_t bits;

    Float16() = default;
    Float16(float x) { // rounds to nearest even
        const uint32_t u = bit_cast<uint32_t>(x);
        if (x != x)
            bits = 0x7fff;
        else if (F == Format::bf16)
            bits = (u + 0x7fff + (u >> 16 & 1)) >> 16;
        else
            bits = bit_cast<uint16_t>(static_cast<_Float16>(x));
    }
    operator float() const {
        return F == Format::bf16 ? bit_cast<float>(uint32_t{bits} << 16) : float(bit_cast<_Float16>(bits));
    }
    Float16 operator-() const { return -float(*this); }
};
template <class T> struct alignas(4) Pair { T x, y; };

#define CUDASIM_OPERATOR(op, name)                                                                          \
    template <Format F> Float16<F> operator op(Float16<F> a, Float16<F> b) { return float(a) op float(b); } \
    template <class T> Pair<T> operator op(Pair<T> a, Pair<T> b) { return {a.x op b.x, a.y op b.y}; }       \
    template <Format F> Float16<F> &operator op##=(Float16<F> &a, Float16<F> b) { return a = a op b; }      \
    template <class T> Pair<T> &operator op##=(Pair<T> &a, Pair<T> b) { return a = a op b; }                \
    template <Format F> Float16<F> name(Float16<F> a, Float16<F> b) { return a op b; }                      \
    template <class T> Pair<T> name##2(Pair<T> a, Pair<T> b) { return a op b; }
// clang-format off
CUDASIM_OPERATOR(+, __hadd) CUDASIM_OPERATOR(-, __hsub) CUDASIM_OPERATOR(*, __hmul) CUDASIM_OPERATOR(/, __hdiv)
    // clang-format on
    template <class T>
    float __low2float(Pair<T> pair) {
    return pair.x;
}
template <class T> float __high2float(Pair<T> pair) { return pair.y; }

} // namespace cudasim

// Defines __<name>, __<name>2 and CUDA's conversion functions for them.
#define CUDASIM_CONVERSIONS(T, name)                                       \
    using T##2 = cudasim::Pair<T>;                                         \
    inline T __float2##name(float x) { return x; }                         \
    inline T __float2##name##_rn(float x) { return x; }                    \
    inline float __##name##2float(T x) { return x; }                       \
    inline T##2 __floats2##name##2_rn(float x, float y) { return {x, y}; } \
    inline T##2 __float22##name##2_rn(float2 v) { return {v.x, v.y}; }     \
    inline float2 __##name##22float2(T##2 v) { return {v.x, v.y}; }        \
    inline unsigned short __##name##_as_ushort(T x) { return x.bits; }     \
    inline T __ushort_as_##name(unsigned short bits) { return cudasim::bit_cast<T>(bits); }
