// Runs a grid. Blocks run one after another until one of them communicates through global memory, or can only poll.
// From then on up to CUDASIM_RESIDENT_BLOCKS are resident and interleave at random, and as on a card, the next block
// starts only when one of those has ended.
#include <memory>

#include "block.h"
#include "memory.h"
#include "streams.h"

namespace cudasim {
namespace {

constexpr int kMaxIdlePasses = 10000; // polling for this long while nothing else happens counts as deadlock

// Over a kernel's launches, for cudasim_take_concurrency.
struct Concurrency {
    long most_in_flight, waits, handovers;
};
std::map<std::string, Concurrency> concurrency;

std::string setting(const char *name, const char *usual) {
    const char *value = getenv(name);
    return value && *value ? value : usual;
}

void check_launch_limits(size_t static_shared_bytes) {
    const dim3 g = launch->grid, b = launch->block;
    if (!g.x || !g.y || !g.z || g.x > INT32_MAX || g.y > 65535 || g.z > 65535)
        fail("invalid grid (%u, %u, %u)", g.x, g.y, g.z);
    if (!b.x || !b.y || !b.z || b.z > 64 || double(b.x) * b.y * b.z > kMaxThreads)
        fail("invalid block (%u, %u, %u)", b.x, b.y, b.z);
    const size_t dynamic = launch->dynamic_shared_bytes, opted_in = dynamic_shared_limit(launch->kernel);
    if (opted_in ? dynamic > opted_in : dynamic + static_shared_bytes > kDefaultSharedBytes)
        fail("%zu dynamic and %zu static bytes of shared memory need a larger "
             "cudaFuncAttributeMaxDynamicSharedMemorySize",
             dynamic, static_shared_bytes);
    if (opted_in + static_shared_bytes > shared_bytes_per_block())
        fail("static and dynamic shared memory exceed %zu KB", shared_bytes_per_block() >> 10);
}

class Grid {
  public:
    explicit Grid(Order &order)
        : order_(order), generator_(order.seed()), shared_(*launch), queue_(size_t{gridDim.x} * gridDim.y * gridDim.z),
          max_resident_(atoi(setting("CUDASIM_RESIDENT_BLOCKS", "4").c_str())) {
        if (max_resident_ < 1 || max_resident_ > kMaxResidentBlocks)
            fail("CUDASIM_RESIDENT_BLOCKS must be from 1 to %d", kMaxResidentBlocks);
        order.arrange(queue_.data(), queue_.size());
    }

    void run() {
        while (started_ < queue_.size() || !resident_.empty()) {
            while (started_ < queue_.size() && resident_.size() < (concurrent_ ? max_resident_ : 1))
                start_block();
            const int place = resident_[generator_() % resident_.size()];
            resume(place);
            run_slice();
            if (!block->live)
                end_block(place);
            if (idle_passes_ > kMaxIdlePasses)
                report_deadlock();
        }
        if (!communication.operations)
            return;
        Concurrency &total = concurrency[launch->name];
        total = {std::max(total.most_in_flight, most_in_flight_), total.waits + communication.waits,
                 total.handovers + communication.handovers};
    }

  private:
    static Block &at(int place) {
        static std::unique_ptr<Block> *const blocks = new std::unique_ptr<Block>[kMaxResidentBlocks];
        return *(blocks[place] ? blocks[place] : blocks[place] = std::make_unique<Block>());
    }

    void start_block() {
        int place = 0;
        while (std::count(resident_.begin(), resident_.end(), place))
            ++place;
        resident_.push_back(place);
        const size_t number = queue_[started_++];
        block = &at(place);
        block->number = number;
        block->index = make_uint3(number % gridDim.x, number / gridDim.x % gridDim.y, number / gridDim.x / gridDim.y);
        block->clocks = {};
        block->has_communicated = false;
        shared_.begin_block(place);
        begin_threads();
    }

    void resume(int place) {
        block = &at(place);
        blockIdx = block->index;
        shared_.resume_block(place);
    }

    // Ends when the block stalls, or by chance: most often just after it has communicated.
    void run_slice() {
        for (bool goes_on = true; goes_on && block->live;) {
            const long before = communication.operations;
            const bool busy = run_pass(order_), communicated = communication.operations != before;
            idle_passes_ = busy ? 0 : idle_passes_ + 1;
            concurrent_ |= communicated || !busy;
            goes_on = busy && (!concurrent_ || generator_() % (communicated ? 2 : 8));
        }
        const long in_flight = std::count_if(resident_.begin(), resident_.end(),
                                             [](int place) { return at(place).has_communicated && at(place).live; });
        most_in_flight_ = std::max(most_in_flight_, in_flight);
    }

    void end_block(int place) {
        end_threads();
        shared_.end_block();
        // dynamic_smem's alignment makes ptxas pad the static part to 1024 bytes.
        if (block->number == 0)
            check_launch_limits((shared_.static_bytes_written() + 1023) / 1024 * 1024);
        resident_.erase(std::find(resident_.begin(), resident_.end(), place));
    }

    [[noreturn]] void report_deadlock() {
        std::string report;
        for (int place : resident_) {
            resume(place);
            report += text("\nblock (%u, %u, %u):", blockIdx.x, blockIdx.y, blockIdx.z) + describe_threads();
        }
        block = nullptr;
        fail("deadlock, with %zu blocks resident and %zu that cannot start%s", resident_.size(),
             queue_.size() - started_, report.c_str());
    }

    Order &order_;
    std::mt19937 generator_; // seeded for each launch, so that a failure repeats when its test runs alone
    SharedMemory shared_;
    std::vector<size_t> queue_; // of the blocks' numbers
    size_t max_resident_, started_ = 0;
    std::vector<int> resident_; // places
    bool concurrent_ = false;
    long idle_passes_ = 0, most_in_flight_ = 0;
};

} // namespace

void run_grid(const Launch &requested) {
    load_kernel(uintptr_t(requested.kernel));
    DeviceAccess access;
    launch = &requested;
    note_launch(requested);
    check_launch_limits(0);
    if (!is_idle()) {
        static Order order("forward");
        if (const std::string name = setting("CUDASIM_ORDER", "forward"); name != order.name())
            order = Order(name);
        gridDim = launch->grid, blockDim = launch->block;
        begin_race_detection();
        Grid(order).run();
        block = nullptr;
        finish_abandoned_stores();
        check_red_zones();
    }
    launch = nullptr;
}

} // namespace cudasim

// A line of "MOST_IN_FLIGHT WAITS HANDOVERS NAME" for each kernel whose blocks have communicated since the last call.
extern "C" CUDASIM_EXPORT const char *cudasim_take_concurrency() {
    using namespace cudasim;
    static std::string lines;
    DeviceAccess access;
    lines.clear();
    for (const auto &[name, c] : concurrency)
        lines += text("%ld %ld %ld %s\n", c.most_in_flight, c.waits, c.handovers, name.c_str());
    concurrency.clear();
    return lines.c_str();
}
