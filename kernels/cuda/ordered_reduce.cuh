// For blocks that take turns at a sum, so that its order is fixed.
#pragma once
#include "common.cuh"

// Zeroed counters, or NULL with the error set.
inline int *new_counters(int count) {
    int *counters = scratch<int>(count);
    return counters && check(cudaMemsetAsync(counters, 0, count * sizeof(int), stream), "zeroing counters") == 0
               ? counters
               : nullptr;
}

// Polls until ready(). No wait here outlasts a tile's work, so after about 20 s the kernel ends with an error: a fault
// in the order of barriers cannot hang the card. The simulator has its own report of a deadlock.
template <class Ready> DEVICE void poll(Ready ready) {
#ifdef __CUDACC__
    if (ready())
        return;
    uint32_t start, now; // in units of 2^32 ns
    asm volatile("mov.u32 %0, %%globaltimer_hi;" : "=r"(start));
    while (!ready()) {
        asm volatile("mov.u32 %0, %%globaltimer_hi;" : "=r"(now));
        // A store to address 0. With a trap here, ptxas keeps the consumers to the registers that they start with.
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
