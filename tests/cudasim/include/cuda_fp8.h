#pragma once
#include "cuda_runtime.h"

// 4 exponent bits (bias 7), 3 mantissa bits, no infinity. Converting rounds to nearest even and saturates at 448.
struct __nv_fp8_e4m3 {
    static constexpr cudasim::Format format = cudasim::Format::e4m3;
    uint8_t __x;

    __nv_fp8_e4m3() = default;
    explicit __nv_fp8_e4m3(float x) {
        const float size = fminf(fabsf(x), 448.f);
        const int exponent = max(ilogbf(size), -6);
        __x = x != x ? 0x7f : signbit(x) << 7 | ((exponent + 6) * 8 + lrintf(ldexpf(size, 3 - exponent)));
    }
    explicit operator float() const {
        const int exponent = __x >> 3 & 15, mantissa = __x & 7;
        const float size = exponent ? ldexpf(8 + mantissa, exponent - 10) : ldexpf(mantissa, -9);
        return (__x & 0x7f) == 0x7f ? NAN : __x & 0x80 ? -size : size;
    }
};

// The top byte of an fp16. Converting rounds to nearest even and saturates at 57344.
struct __nv_fp8_e5m2 {
    static constexpr cudasim::Format format = cudasim::Format::e5m2;
    uint8_t __x;

    __nv_fp8_e5m2() = default;
    explicit __nv_fp8_e5m2(float x) {
        const float size = fminf(fabsf(x), 57344.f);
        const int exponent = max(ilogbf(size), -14);
        __x = x != x ? 0x7f : signbit(x) << 7 | ((exponent + 14) * 4 + lrintf(ldexpf(size, 2 - exponent)));
    }
    explicit operator float() const { return float(cudasim::bit_cast<_Float16>(uint16_t(__x << 8))); }
};
