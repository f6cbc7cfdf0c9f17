// A cooperative thread of execution with its own stack (x86-64 System V; understood by AddressSanitizer).
#pragma once
#include <cstddef>

namespace cudasim {

class Fiber {
  public:
    // The first call starts `entry`, which must never return; later calls continue it. Returns when it suspends.
    void resume(void (*entry)());
    void suspend();

  private:
    static void start();
    void *stack_pointer_ = nullptr; // of whichever side is not running
    char *stack_ = nullptr;
};

} // namespace cudasim
