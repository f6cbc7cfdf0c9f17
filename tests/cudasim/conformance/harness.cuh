// What the test programs share: device arrays, random inputs and result checks.
#pragma once
#include <cmath>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <random>
#include <vector>

#include "ptx.cuh"
#include "tensor_map.cuh"

using namespace ptx;

#define CHECK(call)                                                                          \
    do {                                                                                     \
        if (const int status = static_cast<int>(call)) {                                     \
            printf("FAIL %s:%d: %s returned error %d\n", __FILE__, __LINE__, #call, status); \
            exit(1);                                                                         \
        }                                                                                    \
    } while (0)

template <class T> struct DeviceArray {
    T *data;
    size_t size;

    explicit DeviceArray(size_t size) : size(size) {
        CHECK(cudaMalloc(&data, size * sizeof(T)));
        CHECK(cudaMemset(data, 0xff, size * sizeof(T)));
    }
    explicit DeviceArray(const std::vector<T> &host) : DeviceArray(host.size()) {
        CHECK(cudaMemcpy(data, host.data(), size * sizeof(T), cudaMemcpyHostToDevice));
    }
    DeviceArray(const DeviceArray &) = delete;
    ~DeviceArray() { cudaFree(data); }

    std::vector<T> read() const {
        std::vector<T> host(size);
        CHECK(cudaGetLastError());
        CHECK(cudaMemcpy(host.data(), data, size * sizeof(T), cudaMemcpyDeviceToHost));
        return host;
    }
};

inline std::mt19937 generator(2024);

// Integers in [-range, range]: small enough that products and sums are exact in every format.
template <class T> std::vector<T> random_integers(size_t count, int range) {
    std::vector<T> values(count);
    for (T &value : values)
        value = T(float(int(generator() % (2 * range + 1)) - range));
    return values;
}
template <class T> std::vector<T> random_normals(size_t count) {
    std::normal_distribution<float> normal;
    std::vector<T> values(count);
    for (T &value : values)
        value = T(normal(generator));
    return values;
}

template <class T> const char *type_name() {
    return is_bf16<T> ? "bf16" : std::is_same_v<T, fp16> ? "fp16" : std::is_same_v<T, e4m3> ? "e4m3" : "e5m2";
}
inline const char *major_name(Major major) { return major == Major::K ? "K" : "MN"; }
__host__ __device__ constexpr int swizzle_bytes(Swizzle mode) { return 16 << static_cast<int>(mode); }
__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

inline int checks, failures;

__attribute__((format(printf, 2, 3))) inline void expect(bool passed, const char *format, ...) {
    ++checks;
    if (passed)
        return;
    ++failures;
    va_list arguments;
    va_start(arguments, format);
    printf("FAIL ");
    vprintf(format, arguments);
    printf("\n");
    fflush(stdout);
    va_end(arguments);
}

// Bitwise equality; prints the first few differences.
template <class T> bool same(const std::vector<T> &got, const std::vector<T> &want) {
    int differences = 0;
    for (size_t i = 0; i < want.size(); ++i)
        if (memcmp(&got[i], &want[i], sizeof(T)) && differences++ < 3)
            printf("  [%zu] is %.9g, not %.9g\n", i, double(got[i]), double(want[i]));
    return !differences;
}

// |got - want| / |want| in the 2-norm. NaN, which fails every `<`, if anything is NaN.
template <class T> double relative_error(const std::vector<T> &got, const std::vector<double> &want) {
    double error = 0, norm = 0;
    for (size_t i = 0; i < want.size(); ++i)
        error += pow(float(got[i]) - want[i], 2), norm += pow(want[i], 2);
    return sqrt(error / norm);
}

template <class Work> float milliseconds(int repeats, Work work) {
    cudaEvent_t start, end;
    float elapsed;
    CHECK(cudaEventCreate(&start));
    CHECK(cudaEventCreate(&end));
    CHECK(cudaEventRecord(start));
    for (int i = 0; i < repeats; ++i)
        work();
    CHECK(cudaEventRecord(end));
    CHECK(cudaEventSynchronize(end));
    CHECK(cudaEventElapsedTime(&elapsed, start, end));
    CHECK(cudaEventDestroy(start));
    CHECK(cudaEventDestroy(end));
    return elapsed / repeats;
}

inline int summary() {
    printf("%d of %d checks passed\n", checks - failures, checks);
    return failures != 0;
}
