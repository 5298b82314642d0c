// What the emulator keeps in the 128 opaque bytes of a CUtensorMap.
#pragma once

#include <cuda.h>

#include <cstdint>

namespace treadle::emulator {

struct TiledMap {
  static constexpr uint64_t kMagic = 0x70614D64656C6954;
  static constexpr int kMostAxes = 5;

  uint64_t magic = kMagic;
  uint8_t* base;
  uint64_t extents[kMostAxes];
  uint64_t strides[kMostAxes];  // In bytes.
  uint16_t box[kMostAxes];      // Elements copied along each axis,
  uint8_t steps[kMostAxes];     // and the distance between them.
  uint8_t rank;
  uint8_t swizzle_bytes;  // 16 for none.
  bool fills_with_nan;
  CUtensorMapDataType type;
};

static_assert(sizeof(TiledMap) <= sizeof(CUtensorMap));

}  // namespace treadle::emulator
