// What the simulator keeps inside a CUtensorMap.
#pragma once
#include "cuda.h"

namespace cudasim {

constexpr uint32_t kTensorMapTag = 0x70616d74;
struct TensorMap {
    uint32_t tag;
    CUtensorMapDataType type;
    char *base;
    int64_t sizes[5], strides[5]; // strides in bytes; strides[0] is the element size
    uint16_t box[5];
    uint8_t rank, swizzle_bytes;
};
static_assert(sizeof(TensorMap) <= sizeof(CUtensorMap));

} // namespace cudasim
