// Encodes tensor maps. Rejects what the driver rejects and, unlike the driver, says why.
#include "tensor_map.h"

#include <cstdio>
#include <cstdlib>
#include <string>

#include "cudasim.h"

CUresult cuTensorMapEncodeTiled(CUtensorMap *opaque, CUtensorMapDataType type, cuuint32_t rank, void *base,
                                const cuuint64_t *sizes, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
    using namespace cudasim;
    auto reject = [](const char *rule) {
        return fprintf(stderr, "cudasim: cuTensorMapEncodeTiled: %s\n", rule), CUDA_ERROR_INVALID_VALUE;
    };
    // CUDASIM_FAULT simulates a card that breaks these rules, for the tests of what falls back.
    static const std::string fault = getenv("CUDASIM_FAULT") ? getenv("CUDASIM_FAULT") : "";
    if (fault == "tensor-map")
        return reject("CUDASIM_FAULT refuses every map");
    constexpr int kElementBytes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2};
    if (!opaque || uintptr_t(opaque) % 64)
        return reject("the map must be 64-byte aligned");
    if (uintptr_t(base) % 16)
        return reject("the tensor must be 16-byte aligned");
    if (rank < 1 || rank > 5)
        return reject("the rank must be 1 to 5");
    TensorMap map{kTensorMapTag,         type, static_cast<char *>(base), {}, {kElementBytes[type]}, {}, uint8_t(rank),
                  uint8_t(16 << swizzle)};
    uint64_t box_bytes = map.strides[0];
    for (unsigned d = 0; d < rank; ++d) {
        if (sizes[d] < 1 || sizes[d] > 1ull << 32)
            return reject("sizes must be 1 to 2^32");
        if (box[d] < 1 || box[d] > 256)
            return reject("box sizes must be 1 to 256");
        if (d && (strides[d - 1] % 16 || strides[d - 1] >> 40))
            return reject("strides must be multiples of 16 bytes, below 2^40");
        if (steps[d] < 1 || steps[d] > 8)
            return reject("element strides must be 1 to 8");
        if (steps[d] != 1)
            fail("cuTensorMapEncodeTiled: element strides other than 1 are not modelled");
        map.sizes[d] = sizes[d], map.box[d] = box[d], box_bytes *= box[d];
        if (d)
            map.strides[d] = strides[d - 1];
    }
    const int row_bytes = box[0] * map.strides[0];
    if (row_bytes % 16)
        return reject("the box's rows must be a multiple of 16 bytes");
    if (swizzle && row_bytes > map.swizzle_bytes)
        return reject("the box's rows must not be wider than the swizzle");
    if (box_bytes > 228 << 10)
        return reject("the box must fit in shared memory");
    if (fault == "swizzle")
        map.swizzle_bytes = 16;
    memcpy(opaque, &map, sizeof map);
    return CUDA_SUCCESS;
}
