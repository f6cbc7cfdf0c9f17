#include "fiber.h"

#include <sanitizer/common_interface_defs.h>
#include <sys/mman.h>

#include "cudasim.h"

#ifndef __SANITIZE_ADDRESS__
#define __sanitizer_start_switch_fiber(fake_stack, ...) (void)(fake_stack)
#define __sanitizer_finish_switch_fiber(...)
#endif

// Pushes the callee-saved registers, exchanges the stack pointer with *other, and pops the other side's.
extern "C" __attribute__((visibility("hidden"))) void cudasim_swap_stacks(void **other);
asm(R"(
  .pushsection .text
cudasim_swap_stacks:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov (%rdi), %rax; mov %rsp, (%rdi); mov %rax, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rax; jmp *%rax  # a `ret` would always be mispredicted
  .popsection
)");

namespace cudasim {
namespace {
constexpr size_t kStackBytes = 256 << 10, kGuardBytes = 64 << 10;
void (*starting_entry)();
[[maybe_unused]] const void *host_stack;
[[maybe_unused]] size_t host_stack_bytes;
} // namespace

void Fiber::start() {
    __sanitizer_finish_switch_fiber(nullptr, &host_stack, &host_stack_bytes);
    starting_entry();
}

void Fiber::resume(void (*entry)()) {
    if (!stack_) {
        void *memory =
            mmap(nullptr, kGuardBytes + kStackBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
        stack_ = static_cast<char *>(memory) + kGuardBytes;
        if (memory == MAP_FAILED || mprotect(stack_, kStackBytes, PROT_READ | PROT_WRITE))
            fail("cannot map a fiber stack");
        static size_t stagger; // keeps the stacks' hot ends in different cache sets
        stagger = (stagger + 320) % 16384;
        void **frame = reinterpret_cast<void **>(stack_ + kStackBytes - stagger) - 8;
        frame[6] = reinterpret_cast<void *>(&start); // after six zeroed registers, before a null return address
        stack_pointer_ = frame;
        starting_entry = entry;
    }
    void *fake_stack;
    __sanitizer_start_switch_fiber(&fake_stack, stack_, kStackBytes);
    cudasim_swap_stacks(&stack_pointer_);
    __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
}

void Fiber::suspend() {
    void *fake_stack;
    __sanitizer_start_switch_fiber(&fake_stack, host_stack, host_stack_bytes);
    cudasim_swap_stacks(&stack_pointer_);
    __sanitizer_finish_switch_fiber(fake_stack, &host_stack, &host_stack_bytes);
}

} // namespace cudasim
