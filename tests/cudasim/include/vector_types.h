// CUDA's vector types, with their real alignments so that -fsanitize=alignment rejects what the GPU would.
#pragma once

// clang-format off
#define CUDASIM_VECTORS(name, T)                                                 \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                             \
  struct name##3 { T x, y, z; };                                                 \
  struct alignas(4 * sizeof(T) < 16 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }                     \
  inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }             \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
CUDASIM_VECTORS(uchar, unsigned char) CUDASIM_VECTORS(ushort, unsigned short) CUDASIM_VECTORS(int, int)
CUDASIM_VECTORS(uint, unsigned) CUDASIM_VECTORS(float, float) CUDASIM_VECTORS(double, double)
    // clang-format on

    struct dim3 {
    unsigned x, y, z;
    constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
