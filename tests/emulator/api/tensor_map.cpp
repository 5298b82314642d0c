#include "machine/tensor_map.h"

#include <new>

#include "api/guard.h"
#include "machine/fault.h"
#include "types.h"

using namespace treadle::emulator;

namespace {

struct ElementType {
  int bytes;
  bool is_float;
};

ElementType element_type(CUtensorMapDataType type) {
  switch (type) {
    case CU_TENSOR_MAP_DATA_TYPE_UINT8: return {1, false};
    case CU_TENSOR_MAP_DATA_TYPE_UINT16: return {2, false};
    case CU_TENSOR_MAP_DATA_TYPE_UINT32:
    case CU_TENSOR_MAP_DATA_TYPE_INT32: return {4, false};
    case CU_TENSOR_MAP_DATA_TYPE_UINT64:
    case CU_TENSOR_MAP_DATA_TYPE_INT64: return {8, false};
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT16:
    case CU_TENSOR_MAP_DATA_TYPE_BFLOAT16: return {2, true};
    case CU_TENSOR_MAP_DATA_TYPE_TFLOAT32:
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT32: return {4, true};
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT64: return {8, true};
    default: fault("CUtensorMapDataType ", int(type), " is not modelled");
  }
}

void require_within(const char* what, int axis, uint64_t value, uint64_t most) {
  if (value < 1 || value > most)
    fault("a tensor map's ", what, " along axis ", axis, " is ", value, "; it must be from 1 to ", most);
}

uint8_t* checked_base(void* address) {
  if (reinterpret_cast<uintptr_t>(address) % 16 != 0)
    fault("a tensor map's address ", address, " is not aligned to 16 bytes");
  return static_cast<uint8_t*>(address);
}

}  // namespace

CUresult cuTensorMapEncodeTiled(CUtensorMap* encoded, CUtensorMapDataType type, cuuint32_t rank, void* address,
                                const cuuint64_t* extents, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  return guard([&] {
    if (reinterpret_cast<uintptr_t>(encoded) % 64 != 0) fault("a CUtensorMap must be aligned to 64 bytes");
    if (rank < 1 || rank > TiledMap::kMostAxes) fault("a tensor map's rank is from 1 to 5, not ", rank);
    if (interleave != CU_TENSOR_MAP_INTERLEAVE_NONE) fault("interleaved tensor maps are not modelled");
    if (swizzle > CU_TENSOR_MAP_SWIZZLE_128B) fault("Hopper has no CUtensorMapSwizzle ", int(swizzle));
    if (promotion > CU_TENSOR_MAP_L2_PROMOTION_L2_256B) fault("there is no CUtensorMapL2promotion ", int(promotion));

    const ElementType element = element_type(type);
    TiledMap map{};
    map.base = checked_base(address);
    map.rank = rank;
    map.type = type;
    map.swizzle_bytes = 16 << swizzle;
    map.fills_with_nan = fill != CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE;
    if (map.fills_with_nan && !element.is_float) fault("only a tensor map of floats can fill with NaN");

    for (uint32_t axis = 0; axis < rank; ++axis) {
      require_within("extent", axis, extents[axis], uint64_t(1) << 32);
      require_within("box", axis, box[axis], 256);
      require_within("element stride", axis, steps[axis], 8);
      map.extents[axis] = extents[axis];
      map.strides[axis] = axis == 0 ? element.bytes : strides[axis - 1];
      map.steps[axis] = steps[axis];
      map.box[axis] = treadle::kernels::ceil_div(box[axis], steps[axis]);
      if (axis > 0 && (map.strides[axis] % 16 != 0 || map.strides[axis] >> 40))
        fault("a tensor map's stride along axis ", axis, " is ", map.strides[axis],
              " bytes; it must be a multiple of 16 below 2^40");
    }

    const int row_bytes = box[0] * element.bytes;
    if (steps[0] != 1) fault("an element stride along axis 0 is not modelled");
    if (row_bytes % 16 != 0) fault("a box's rows have ", row_bytes, " bytes, which is not a multiple of 16");
    if (swizzle != CU_TENSOR_MAP_SWIZZLE_NONE && row_bytes != map.swizzle_bytes)
      fault("a box's rows have ", row_bytes, " bytes, but the swizzle spans ", int(map.swizzle_bytes),
            "; longer rows are invalid and shorter ones are not modelled");
    new (encoded) TiledMap(map);
  });
}

CUresult cuTensorMapReplaceAddress(CUtensorMap* encoded, void* address) {
  return guard([&] {
    TiledMap& map = *reinterpret_cast<TiledMap*>(encoded);
    if (map.magic != TiledMap::kMagic) fault("the tensor map was never encoded");
    map.base = checked_base(address);
  });
}
