// Semaphores in global memory, with which blocks add to one sum in a fixed order.
#pragma once
#include "common.cuh"

// Zeroed counters, or NULL with the error set.
inline int *zeroed_counters(int count) {
    int *counters = workspace<int>(count);
    return counters && check(cudaMemsetAsync(counters, 0, count * sizeof(int), stream), "zeroing counters") == 0
               ? counters
               : nullptr;
}

// Spins until ready() holds. No correct wait outlasts a tile's work, so after about 20 s the kernel ends with an error,
// and a synchronization bug cannot hang the GPU. The simulator reports deadlocks itself.
template <class Ready> DEVICE void spin_until(Ready ready) {
#ifdef __CUDACC__
    if (ready())
        return;
    uint32_t start, now; // in units of 2^32 ns
    asm volatile("mov.u32 %0, %%globaltimer_hi;" : "=r"(start));
    while (!ready()) {
        asm volatile("mov.u32 %0, %%globaltimer_hi;" : "=r"(now));
        // Faults by storing to address 0. With a trap here, ptxas limits the consumers to their initial registers.
        if (now - start > 4)
            asm volatile("st.volatile.global.u32 [%0], %1;" ::"l"(uint64_t(0)), "r"(now));
    }
#else
    while (!ready())
        cudasim::wait_for_other_blocks();
#endif
}

DEVICE int load_acquire(const int *counter) {
    int value;
    PTX_ASM("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
    PTX_SIM(cudasim::acquire(counter), value = *counter);
    return value;
}

// Whoever acquires the value also sees what this thread's block wrote before its last barrier.
DEVICE void store_release(int *counter, int value) {
    PTX_ASM("st.release.gpu.global.s32 [%0], %1;" ::"l"(counter), "r"(value) : "memory");
    PTX_SIM(cudasim::release(counter), *counter = value);
}
