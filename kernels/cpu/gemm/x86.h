/* The bf16 instructions of x86 processors, for the AVX-512 build. They are written in assembly, so that the rest of the
 * library runs on processors without them. A test replaces this file by a software model. */
#pragma once
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "kernels/cpu/vector.h"

MG_INLINE bool is_amd(void) { return __builtin_cpu_is("amd"); }

/* ---- AVX512-BF16 ---- */

MG_INLINE bool has_vdpbf16ps(void) { return __builtin_cpu_supports("avx512bf16"); }

MG_INLINE vec vdpbf16ps(vec a, vec b, vec sum) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

/* 32 values rounded to bf16, `low` first. Subnormals become zeros. */
MG_INLINE vec vcvtne2ps2bf16(vec low, vec high) {
    __asm__("vcvtne2ps2bf16 %0, %1, %0" : "+v"(low) : "v"(high));
    return low;
}

MG_INLINE vec load_bf16(const uint16_t *from) {
    return (vec)((lane_bits)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)from)) << 16);
}

/* 16 words, each of one 16-bit value from `low` and one from `high`. */
MG_INLINE vec interleave_halves(const uint16_t *low, const uint16_t *high) {
    const lane_bits x = (lane_bits)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)low)),
                    y = (lane_bits)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)high));
    return (vec)(x | y << 16);
}

/* ---- AMX ---- */

/* Whether the processor has AMX-BF16, and Linux lets this process use its registers from now on. */
MG_INLINE bool request_amx(void) {
    enum { AMX_BF16 = 1 << 22, AMX_TILE = 1 << 24, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) && d & AMX_BF16 && d & AMX_TILE &&
           syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
}

/* A tile register is named by a digit. A stride is in bytes. */
#define LDTILECFG(config) __asm__ volatile("ldtilecfg (%0)" ::"r"(config) : "memory")
#define TILERELEASE() __asm__ volatile("tilerelease")
#define TILEZERO(tile) __asm__ volatile("tilezero %tmm" #tile)
#define TILELOADD(tile, from, stride) \
    __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #tile ::"r"(from), "r"((int64_t)(stride)) : "memory")
/* The same, with a hint that the data will not be used again soon. */
#define TILELOADDT1(tile, from, stride) \
    __asm__ volatile("tileloaddt1 (%0,%1,1), %%tmm" #tile ::"r"(from), "r"((int64_t)(stride)) : "memory")
#define TILESTORED(tile, to, stride) \
    __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1,1)" ::"r"(to), "r"((int64_t)(stride)) : "memory")
#define TDPBF16PS(sum, a, b) __asm__ volatile("tdpbf16ps %tmm" #b ", %tmm" #a ", %tmm" #sum)
