// ldmatrix, stmatrix, mma.sync and wgmma. Each warp computes its own 16 rows of a wgmma, and does so at the wait.
#include <algorithm>

#include "block.h"
#include "cuda_bf16.h"
#include "cuda_fp16.h"
#include "cuda_fp8.h"
#include "memory.h"

namespace cudasim {
namespace {

template <class T> T &operand(void *const *lanes, int lane) {
    if (!lanes[lane])
        fail("lane %d is missing from a matrix instruction, which needs the whole warp", lane);
    return *static_cast<T *>(lanes[lane]);
}

struct MatrixMove {
    uint16_t *halves, *row;
    int count;
    bool transpose;
};

template <bool Load>
void move_matrices(const char *name, const uint32_t *registers, int count, bool transpose, const void *row) {
    if (lane() < 8 * count)
        shared_pointer(name, shared_address(row), 16, 16);
    MatrixMove mine{(uint16_t *)registers, (uint16_t *)row, count, transpose};
    auto apply = [](void *const *lanes) {
        uint16_t *rows[32];
        for (int lane = 0; lane < 32; ++lane)
            rows[lane] = operand<MatrixMove>(lanes, lane).row;
        for (int lane = 0; lane < 32; ++lane) {
            const MatrixMove &move = operand<MatrixMove>(lanes, lane);
            for (int i = 0; i < 2 * move.count; ++i) {
                const int r = lane / 4, c = lane % 4 * 2 + i % 2;
                uint16_t &cell = move.transpose ? rows[i / 2 * 8 + c][r] : rows[i / 2 * 8 + r][c];
                Load ? move.halves[i] = cell : cell = move.halves[i];
            }
        }
    };
    join({name, ~0u, apply, &mine});
}

// One warp's MMA. Both operands are stored [k][m or n] as floats; K spans 32 bytes in every format.
class WarpMma {
  public:
    float a[32][16], b[32][256];

    explicit WarpMma(Format format) : size_(format >= Format::e4m3 ? 1 : 2) {
        static const std::vector<float> tables[] = {
            all_values<__nv_bfloat16, uint16_t>(), all_values<__half, uint16_t>(), all_values<__nv_fp8_e4m3, uint8_t>(),
            all_values<__nv_fp8_e5m2, uint8_t>()};
        a_values_ = tables[int(format)].data();
        b_values_ = tables[int(size_ == 1 ? Format::e4m3 : format)].data();
    }

    // Register r of a lane holds 4 bytes of K, from byte 4 * (lane % 4) of one half.
    void load_a(int lane, const uint32_t *registers) {
        for (int r = 0; r < 4; ++r)
            decode(a_values_, &registers[r], 4, &a[(lane % 4 * 4 + r / 2 * 16) / size_][lane / 4 + r % 2 * 8], 16);
    }
    void load_b(int lane, const uint32_t *registers) {
        for (int r = 0; r < 2; ++r)
            decode(b_values_, &registers[r], 4, &b[(lane % 4 * 4 + r * 16) / size_][lane / 4], 256);
    }

    // Reads rows [first, first + count) of the operand that a descriptor describes.
    template <int Pitch>
    void load_shared(float (&to)[32][Pitch], uint64_t descriptor, bool mn_major, int first, int count) {
        if (descriptor >> 49 & 7)
            fail("wgmma: descriptor base offsets are not modelled");
        const uint32_t start = (descriptor & 0xffff) * 16 + ((descriptor >> 52 & 0x3ff) << 18);
        const uint32_t leading = (descriptor >> 16 & 0x3fff) * 16, stride = (descriptor >> 32 & 0x3fff) * 16;
        const int width = descriptor >> 62 ? 256 >> (descriptor >> 62) : 16;
        const float *values = &to[0][0] == &a[0][0] ? a_values_ : b_values_;
        auto chunk = [&](uint32_t offset) { return async_read("wgmma", swizzle_address(start + offset, width)); };
        if (mn_major) {
            const uint32_t mn_step = width == 16 ? stride : leading, k_step = width == 16 ? leading : stride;
            for (int i = 0; i < count; i += 8) {
                const uint32_t column = 2 * (first + i) / width * mn_step + 2 * (first + i) % width;
                for (int k = 0; k < 16; ++k)
                    decode(values, chunk(column + k / 8 * k_step + k % 8 * width), 16, &to[k][i], 1);
            }
        } else {
            for (int i = 0; i < count; ++i) {
                const uint32_t row = (first + i) / 8 * stride + i % 8 * width;
                decode(values, chunk(row), 16, &to[0][i], Pitch);
                decode(values, chunk(row + (width == 16 ? leading : 16)), 16, &to[16 / size_][i], Pitch);
            }
        }
    }

    // Adds a * b to the lanes' accumulators. The sums do not depend on the host's vector width.
    __attribute__((target_clones("avx2", "default"), no_sanitize("address", "undefined"))) void
    multiply(int n, float *const *d, bool accumulate) const {
        using Eight = float __attribute__((vector_size(32), aligned(4)));
        for (int column = 0; column < n; column += 8) {
            for (int half = 0; half < 2; ++half) {
                Eight sums[8] = {};
                for (int k = 0; k < 32 / size_; ++k)
                    for (int row = 0; row < 8; ++row)
                        sums[row] += a[k][8 * half + row] * *reinterpret_cast<const Eight *>(&b[k][column]);
                for (int lane = 0; lane < 32; ++lane) {
                    float *pair = d[lane] + column / 2 + 2 * half;
                    for (int i = 0; i < 2; ++i)
                        pair[i] = sums[lane / 4][lane % 4 * 2 + i] + (accumulate ? pair[i] : 0.f);
                }
            }
        }
    }

  private:
    template <class T, class Bits> static std::vector<float> all_values() {
        std::vector<float> values(1 << 8 * sizeof(T));
        for (size_t i = 0; i < values.size(); ++i)
            values[i] = float(bit_cast<T>(Bits(i)));
        return values;
    }
    void decode(const float *values, const void *from, int bytes, float *to, int step) const {
        if (size_ == 1)
            for (int i = 0; i < bytes; ++i)
                to[i * step] = values[static_cast<const uint8_t *>(from)[i]];
        else
            for (int i = 0; i < bytes / 2; ++i)
                to[i * step] = values[static_cast<const uint16_t *>(from)[i]];
    }

    int size_; // bytes per element
    const float *a_values_, *b_values_;
};

auto fields(const Wgmma &w) {
    return std::tie(w.format, w.n, w.accumulate, w.a_in_registers, w.a_mn_major, w.b_mn_major, w.a_descriptor,
                    w.b_descriptor);
}

// Runs the oldest wgmma of the current warp.
void retire_wgmma(Thread *warp) {
    const Wgmma w = warp->wgmmas.in_flight.front().second.instruction;
    WarpMma mma(w.format);
    float *d[32];
    for (int lane = 0; lane < 32; ++lane) {
        auto &queue = warp[lane].wgmmas;
        if (queue.in_flight.empty() || fields(queue.in_flight.front().second.instruction) != fields(w))
            fail("wgmma: lanes 0 and %d disagree on the instruction or its descriptors", lane);
        const LaneWgmma mine = queue.pop();
        d[lane] = mine.d;
        if (w.a_in_registers)
            mma.load_a(lane, mine.a);
    }
    if (!w.a_in_registers)
        mma.load_shared(mma.a, w.a_descriptor, w.a_mn_major, warp->id % 128 / 2, 16);
    mma.load_shared(mma.b, w.b_descriptor, w.b_mn_major, 0, w.n);
    mma.multiply(w.n, d, w.accumulate);
}

} // namespace

void ldmatrix(uint32_t *registers, int count, bool transpose, const void *row) {
    move_matrices<true>("ldmatrix", registers, count, transpose, row);
}
void stmatrix(const uint32_t *registers, int count, bool transpose, void *row) {
    move_matrices<false>("stmatrix", registers, count, transpose, row);
}

void mma(Format format, float *d, const uint32_t *a, uint32_t b0, uint32_t b1) {
    struct Fragments {
        Format format;
        float *d;
        const uint32_t *a;
        uint32_t b[2];
    } mine{format, d, a, {b0, b1}};
    auto apply = [](void *const *lanes) {
        WarpMma mma(operand<Fragments>(lanes, 0).format);
        float *accumulators[32];
        for (int lane = 0; lane < 32; ++lane) {
            const Fragments &fragments = operand<Fragments>(lanes, lane);
            mma.load_a(lane, fragments.a);
            mma.load_b(lane, fragments.b);
            accumulators[lane] = fragments.d;
        }
        mma.multiply(8, accumulators, true);
    };
    join({"mma", ~0u, apply, &mine});
}

void wgmma(const Wgmma &instruction, float *d, const uint32_t *a) {
    if ((self->id | 127) >= block->size)
        fail("wgmma needs a whole warpgroup of 128 threads");
    if (!self->wgmma_fenced)
        fail("wgmma: no wgmma_fence since the start or the last wgmma_wait");
    ++self->wgmmas_issued;
    self->wgmmas.issue(a ? LaneWgmma{instruction, d, {a[0], a[1], a[2], a[3]}} : LaneWgmma{instruction, d, {}});
}
void wgmma_fence() { self->wgmma_fenced = true; }
void wgmma_commit() { self->wgmmas.commit(); }

void wgmma_wait(int pending, std::initializer_list<Span> accumulators) {
    const auto &in_flight = self->wgmmas.in_flight;
    auto due = [&](const auto &entry) { return entry.first < self->wgmmas.open_group - pending; };
    for (auto entry = in_flight.begin(); lane() == 0 && entry != in_flight.end() && due(*entry); ++entry) {
        const float *d = entry->second.d;
        const bool named = std::any_of(accumulators.begin(), accumulators.end(), [&](Span s) { return s.contains(d); });
        const bool still_busy =
            std::any_of(entry + 1, in_flight.end(), [&](const auto &later) { return later.second.d == d; });
        if (!named && !still_busy)
            fail("wgmma_wait completes an accumulator that it does not name");
    }
    self->wgmma_fenced = false;
    auto apply = [](void *const *lanes) {
        while (self->wgmmas.due(operand<int>(lanes, 0)))
            retire_wgmma(self);
    };
    join({"wgmma_wait", ~0u, apply, &pending});
}

} // namespace cudasim
