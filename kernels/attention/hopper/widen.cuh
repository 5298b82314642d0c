// Turns fp8 blocks of K or V into the 16-bit type of the products, between TMA and the tensor cores.
#pragma once

#include "fusion/cast.cuh"
#include "primitives/pipeline.cuh"
#include "primitives/shared.cuh"
#include "ptx/tma.cuh"

namespace treadle::kernels::attention::hopper {

/// Eight values, from two words.
template <class Wide, class Narrow>
TREADLE_DEVICE Vec<Wide, 8> widened(uint32_t low, uint32_t high) {
  if constexpr (kIsSame<Wide, Float16>) {
    const auto pair = [](uint32_t bits) { return ptx::unpack_to_half2<Narrow>(uint16_t(bits)); };
    return {{pair(low), pair(low >> 16), pair(high), pair(high >> 16)}};
  } else {
    return cast<Wide>(cast<float>(Vec<Narrow, 8>{{low, high}}));
  }
}

/// A whole warpgroup moves one block on. Neighbouring lanes take neighbouring rows, which both swizzles spread over all
/// banks.
template <int kInFlight, class NarrowPipe, class NarrowBlocks, class WidePipe, class WideBlocks>
TREADLE_DEVICE void widen_block(NarrowPipe& narrow_pipe, NarrowBlocks narrow, WidePipe& wide_pipe, WideBlocks wide) {
  using From = decltype(narrow[0]);
  using To = decltype(wide[0]);
  using Words = Vec<uint32_t, 4>;
  constexpr int kWidth = sizeof(Words);
  constexpr int kColumnStep = kWarpgroupThreads / From::kRows * kWidth;
  constexpr int kRounds = From::kColumns / kColumnStep;
  constexpr int kBatch = kRounds % kInFlight == 0 ? kInFlight : 2;
  static_assert(kWarpgroupThreads % From::kRows == 0 && kRounds % kBatch == 0);
  const int row = thread_in_warpgroup() % From::kRows;
  const int first = thread_in_warpgroup() / From::kRows * kWidth;

  const Stage source = narrow_pipe.wait();
  const Stage target = wide_pipe.acquire();
#pragma unroll 1
  for (int column = first; column < From::kColumns; column += kBatch * kColumnStep) {
    Words words[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      words[i] = ptx::load_shared<Words>(narrow[source].address_of(row, column + i * kColumnStep));
#pragma unroll
    for (int i = 0; i < 2 * kBatch; ++i) {
      const Words& from = words[i / 2];
      ptx::store_shared(wide[target].address_of(row, column + i / 2 * kColumnStep + i % 2 * kWidth / 2),
                        widened<typename To::Element, typename From::Element>(from[i % 2 * 2], from[i % 2 * 2 + 1]));
    }
  }
  ptx::fence_proxy_async();
  narrow_pipe.release(source);
  if (ptx::lane_index() == 0) wide_pipe.commit(target);
  ptx::sync_warp();
}

}  // namespace treadle::kernels::attention::hopper
