// How often each kernel and each costly call has run, for the tests.
#include <dlfcn.h>

#include <fstream>
#include <map>
#include <set>
#include <string>

#include "memory.h"

namespace {
std::mutex mutex;
std::map<std::string, long> &counts = *new std::map<std::string, long>; // outlives destructors that free memory
} // namespace

void cudasim::count(const char *name, long amount) {
    std::lock_guard lock(mutex);
    counts[name] += amount;
}

// The file that CUDASIM_KERNEL_LOG names gets each kernel's offset in its library, once from each process.
void cudasim::note_launch(const Launch &launch) {
    static std::set<const void *> seen;
    count(launch.name);
    launches++;
    const char *log = getenv("CUDASIM_KERNEL_LOG");
    if (Dl_info library; log && seen.insert(launch.kernel).second && dladdr(launch.kernel, &library))
        std::ofstream(log, std::ios::app)
            << std::hex << uintptr_t(launch.kernel) - uintptr_t(library.dli_fbase) << '\n';
}

// A line of "COUNT NAME" for each name since the last call.
extern "C" CUDASIM_EXPORT const char *cudasim_take_counts() {
    static std::string text;
    std::lock_guard lock(mutex);
    text.clear();
    for (const auto &[name, count] : counts)
        text += std::to_string(count) + " " + name + "\n";
    counts.clear();
    return text.c_str();
}
