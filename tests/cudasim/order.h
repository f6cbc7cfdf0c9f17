// The order of blocks, warps and lanes. CUDASIM_ORDER is forward (the default), reverse, random or random:SEED.
#pragma once
#include <algorithm>
#include <cstdio>
#include <numeric>
#include <random>
#include <string>

#include "cudasim.h"

namespace cudasim {

class Order {
  public:
    explicit Order(const std::string &name) : name_(name), reverse_(name == "reverse") {
        random_ = name == "random" || sscanf(name.c_str(), "random:%u", &seed_) == 1;
        if (!reverse_ && !random_ && name != "forward")
            fail("CUDASIM_ORDER must be forward, reverse or random[:SEED]");
        generator_.seed(seed_);
    }
    const std::string &name() const { return name_; }
    unsigned seed() const { return seed_; }

    template <class T> void arrange(T *items, size_t count) {
        std::iota(items, items + count, 0);
        if (reverse_)
            std::reverse(items, items + count);
        if (random_)
            std::shuffle(items, items + count, generator_);
    }
    bool preempt() { return random_ && generator_() % 4 == 0; }

  private:
    std::string name_;
    bool reverse_, random_;
    unsigned seed_ = 1;
    std::mt19937 generator_;
};

} // namespace cudasim
