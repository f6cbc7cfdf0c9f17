// The simulator's entry points. Kernels reach them through cuda_runtime.h and ptx.cuh, never directly.
#pragma once
#include <cstdint>
#include <cstring>
#include <functional>
#include <initializer_list>
#include <memory>
#include <tuple>

#include "cuda.h"
#include "cuda_runtime_api.h"
#include "vector_types.h"

#define CUDASIM_EXPORT __attribute__((visibility("default"))) // for stand-ins that are libraries of their own

namespace cudasim {

// Prints the message with the running kernel, block and thread, then aborts.
[[noreturn]] CUDASIM_EXPORT __attribute__((format(printf, 1, 2))) void fail(const char *format, ...);

CUDASIM_EXPORT void count(const char *name, long amount = 1); // kernels, calls and bytes, for cudasim_take_counts

template <class To, class From> To bit_cast(const From &from) { return __builtin_bit_cast(To, from); }

struct Launch {
    const char *name;
    const void *kernel;
    dim3 grid, block;
    size_t dynamic_shared_bytes;
    const void *module_tls;           // any thread-local of the kernel's module: locates its __shared__ variables
    std::function<void()> run_thread; // holds copies of the arguments
};
// Runs the grid, or adds it to the graph that the stream is capturing.
void queue_grid(const Launch &launch, cudaStream_t stream);
void run_grid(const Launch &launch);
void check_kernel_argument(const char *kernel, const volatile void *pointer);

// Returns a callable with the kernel's own parameters, so that arguments convert as they do after <<<...>>>.
template <class... Params>
auto bind(const char *name, void (*kernel)(Params...), dim3 grid, dim3 block, size_t shared_bytes,
          cudaStream_t stream) {
    return [=](Params... params) {
        [[maybe_unused]] auto check = [name](auto &param) {
            if constexpr (std::is_convertible_v<decltype(param), const volatile void *>)
                check_kernel_argument(name, param);
        };
        (check(params), ...);
        static thread_local char module_tls;
        // The lambda must not capture the arguments by value. Under -ftrivial-auto-var-init, GCC 12 then zeroes bytes
        // of the Hopper kernels' parameters that are not padding.
        const auto copies = std::make_shared<std::tuple<Params...>>(params...);
        queue_grid({name, reinterpret_cast<const void *>(kernel), grid, block, shared_bytes, &module_tls,
                    [=] { std::apply(kernel, *copies); }},
                   stream);
    };
}

int lane();
void yield();                   // lets other threads and blocks run: for polling loops
int sync_block(bool predicate); // returns how many threads passed true
uint64_t shuffle(uint32_t mask, uint64_t value, int source_lane);
uint32_t ballot(uint32_t mask, bool predicate);
void named_barrier(int id, int threads, bool wait);
void setmaxnreg(int registers, bool increase);

// Global memory between blocks: see races.cc.
void note_read(const char *what, const void *global, size_t bytes);
void note_write(const char *what, const void *global, size_t bytes);
void note_atomic(const void *address, size_t bytes, bool is_float);
void acquire(const void *counter);
void release(const void *counter);
void wait_for_other_blocks(); // yields, in a loop that polls global memory
void threadfence();
void fence_proxy_async_global();

void *dynamic_shared();
uint32_t shared_address(const void *pointer);
void fence_proxy_async();

void mbarrier_init(uint64_t *bar, int arrivals);
void mbarrier_update(uint64_t *bar, int arrivals, int expected_bytes);
bool mbarrier_try_wait(uint64_t *bar, int parity);
void mbarrier_wait(uint64_t *bar, int parity);

void cp_async(void *shared, const void *global, int bytes, int valid_bytes);
void cp_async_commit();
void cp_async_wait(int pending);
void cp_async_arrive(uint64_t *bar);
void tma_load(void *shared, const CUtensorMap &map, const int *at, int rank, uint64_t *bar);
void tma_store(const CUtensorMap &map, const int *at, int rank, const void *shared, bool add);
void bulk_load(void *shared, const void *global, int bytes, uint64_t *bar);
void bulk_store(void *global, const void *shared, int bytes, bool add);
void bulk_commit();
void bulk_wait_read(int pending);
void bulk_wait(int pending);

enum class Format { bf16, fp16, e4m3, e5m2 }; // of an MMA's a. With e5m2, its b is e4m3
struct Wgmma {                                // the part of the instruction that all threads must agree on
    Format format;
    int n;
    bool accumulate, a_in_registers, a_mn_major, b_mn_major;
    uint64_t a_descriptor, b_descriptor;
};
struct Span {
    const void *start;
    size_t bytes;
    bool contains(const volatile void *p) const { return uintptr_t(p) - uintptr_t(start) < bytes; }
};
void ldmatrix(uint32_t *registers, int count, bool transpose, const void *row);
void stmatrix(const uint32_t *registers, int count, bool transpose, void *row);
void mma(Format format, float *d, const uint32_t *a, uint32_t b0, uint32_t b1);
void wgmma(const Wgmma &instruction, float *d, const uint32_t *a);
void wgmma_fence();
void wgmma_commit();
void wgmma_wait(int pending, std::initializer_list<Span> accumulators);

} // namespace cudasim
