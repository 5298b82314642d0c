#include "ptx/mma.cuh"

#include <cstring>

#include "models/models.h"
#include "models/tensor_core.h"

namespace treadle::kernels::ptx {

using namespace emulator;

void model::mma(Operand type, void* d, const uint32_t* a, const uint32_t* b) {
  struct Registers {
    Operand type;
    uint32_t* d;
    const uint32_t *a, *b;
  } own{type, static_cast<uint32_t*>(d), a, b};
  converge("mma.sync", &own, [](Warp& warp) {
    require_whole_warp(warp, "mma.sync");
    constexpr int kColumns = 8;
    SumColumn sums[kColumns];
    uint8_t a[kWarpRows * kStepBytes], b[kColumns * kStepBytes];
    for (int lane = 0; lane < kLanes; ++lane) {
      const Registers& registers = arguments_of<Registers>(warp, lane);
      place_a_registers(a, lane, registers.a);
      for (int r = 0; r < 2; ++r) std::memcpy(b + lane / 4 * kStepBytes + r * 16 + lane % 4 * 4, registers.b + r, 4);
      for (int i = 0; i < 4; ++i) sum_of(sums, lane, i) = registers.d[i];
    }
    const Operand type = first_arguments<Registers>(warp).type;
    multiply_add(sums, kColumns, {type, Major::kK, a}, {type, Major::kK, b});
    for (int lane = 0; lane < kLanes; ++lane)
      for (int i = 0; i < 4; ++i) arguments_of<Registers>(warp, lane).d[i] = sum_of(sums, lane, i);
  });
}

}  // namespace treadle::kernels::ptx
