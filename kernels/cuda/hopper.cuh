// What the warp-specialized Hopper kernels share. A block has one producer warpgroup and two consumers, which pass
// stages of shared memory through a pipeline.
#pragma once
#include "ordered_reduce.cuh"
#include "tiles.cuh"

// Other architectures get empty kernels, which are never chosen.
#if !defined(__CUDA_ARCH__) || defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define MG_HOPPER_CODE
#endif

// Code for sm_90a runs on no other architecture, not even a later one.
inline bool is_sm90() { return gpu.major == 9 && gpu.minor == 0; }

constexpr int WARPGROUP = 128, CONSUMERS = 2 * WARPGROUP, CONSUMER_WARPS = CONSUMERS / WARP;
constexpr int HOPPER_THREADS = WARPGROUP + CONSUMERS;
constexpr int HOPPER_REGISTERS = 168; // of each thread at the launch, before setmaxnreg moves them to the consumers

// The driver rejected a tensor map or a launch, and the error is set. A self-check then chooses another kernel.
constexpr int LAUNCH_REJECTED = -2;

template <class... Params, class... Values>
int launch_hopper(const char *name, void (*kernel)(Params...), int blocks, int shared_bytes, const Values &...values) {
#ifdef __CUDACC__
    // setmaxnreg would make the consumers wait forever for registers that the block was not given.
    cudaFuncAttributes compiled;
    if (check(cudaFuncGetAttributes(&compiled, kernel), name) < 0)
        return LAUNCH_REJECTED;
    if (compiled.numRegs < HOPPER_REGISTERS) {
        core->fail(MG_EDEVICE, "%s was not compiled for sm_90a with all its registers", name);
        return LAUNCH_REJECTED;
    }
#endif
    return launch(name, kernel, blocks, HOPPER_THREADS, shared_bytes, values...) < 0 ? LAUNCH_REJECTED : 0;
}

DEVICE void wait_for_phase(uint64_t *barrier, int parity) {
    PTX_GPU(spin_until([&] { return ptx::mbarrier_try_wait(barrier, parity); }));
    PTX_SIM(ptx::mbarrier_wait(barrier, parity));
}

// A circular buffer of STAGES stages between producer threads and the consumer warps, with a full and an empty
// mbarrier for each stage. Each side counts its iterations from 0, and iteration n uses stage n % STAGES.
template <int STAGES> struct Pipeline {
    uint64_t full[STAGES], empty[STAGES];

    DEVICE void init(int reading_warps, int producers = 1) {
        for (int i = 0; i < STAGES; i++) {
            ptx::mbarrier_init(&full[i], producers);
            ptx::mbarrier_init(&empty[i], reading_warps);
        }
    }
    DEVICE void producer_acquire(unsigned iter) { wait_for_phase(&empty[iter % STAGES], ~(iter / STAGES) & 1); }
    // Returns the barrier for the stage's loads. Once `bytes` have arrived on it, the consumers see them and the
    // caller's own stores.
    DEVICE uint64_t *producer_expect_bytes(unsigned iter, int bytes) {
        ptx::mbarrier_arrive_expect_tx(&full[iter % STAGES], bytes);
        return &full[iter % STAGES];
    }
    DEVICE void producer_commit(unsigned iter) { ptx::mbarrier_arrive(&full[iter % STAGES]); }
    DEVICE void consumer_wait(unsigned iter) { wait_for_phase(&full[iter % STAGES], iter / STAGES & 1); }
    // The whole warp calls it.
    DEVICE void consumer_release(unsigned iter) {
        __syncwarp();
        if (lane() == 0)
            ptx::mbarrier_arrive(&empty[iter % STAGES]);
    }
};
