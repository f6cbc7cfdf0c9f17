// How often each kernel and each costly call has run, for the tests.
#include <map>
#include <mutex>
#include <string>

#include "cudasim.h"

namespace {
std::mutex mutex;
std::map<std::string, long> &counts = *new std::map<std::string, long>; // outlives destructors that free memory
} // namespace

void cudasim::count(const char *name, long amount) {
    std::lock_guard lock(mutex);
    counts[name] += amount;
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
