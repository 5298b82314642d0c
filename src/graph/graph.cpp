#include "graph/graph.h"

namespace treadle {

Dtype dtype_of(DataType type) {
  switch (type) {
    case DataType::DOUBLE: return Dtype::kFloat64;
    case DataType::HALF: return Dtype::kFloat16;
    case DataType::BFLOAT16: return Dtype::kBFloat16;
    case DataType::FP8_E4M3: return Dtype::kE4M3;
    case DataType::FP8_E5M2: return Dtype::kE5M2;
    case DataType::FP8_E8M0: return Dtype::kE8M0;
    case DataType::FP4_E2M1: return Dtype::kE2M1;
    case DataType::INT64: return Dtype::kInt64;
    case DataType::INT32: return Dtype::kInt32;
    case DataType::INT8:
    case DataType::INT8x4:
    case DataType::INT8x32: return Dtype::kInt8;
    case DataType::UINT8:
    case DataType::UINT8x4: return Dtype::kUint8;
    case DataType::INT4: return Dtype::kInt4;
    case DataType::BOOLEAN: return Dtype::kBool;
    case DataType::COMPLEX_FP32: return Dtype::kComplex64;
    case DataType::COMPLEX_FP64: return Dtype::kComplex128;
    default: return Dtype::kFloat32;
  }
}

}  // namespace treadle
