// A warpgroup's asynchronous products over a whole K extent: accumulator[64 x N] (+)= a[64 x K] * b[N x K]^T.
// A SharedTile is an operand whose columns are K. transposed(tile) is one whose rows are K, such as V in P * V.
// `a` may also be a RegisterOperand.
#pragma once

#include "primitives/fragment.cuh"
#include "primitives/shared.cuh"
#include "ptx/wgmma.cuh"

namespace treadle::kernels::wgmma {

template <class Tile, ptx::Major kMajor_>
struct SharedOperand {
  using Element = typename Tile::Element;
  static constexpr ptx::Major kMajor = kMajor_;
  static constexpr bool kIsKMajor = kMajor == ptx::Major::kK;
  static constexpr int kExtent = kIsKMajor ? Tile::kRows : Tile::kColumns;  // M or N.
  static constexpr int kDepth = kIsKMajor ? Tile::kColumns : Tile::kRows;
  static constexpr int kStepDepth = 32 / sizeof(Element);
  static constexpr int kSteps = kDepth / kStepDepth;
  static_assert(kDepth % kStepDepth == 0);
  static_assert(kIsKMajor || sizeof(Element) == 2, "wgmma transposes only 16-bit types");

  Tile tile;

  // Only the low word depends on the address and the step, so that stepping is one 32-bit addition.
  TREADLE_DEVICE uint64_t descriptor(int step) const {
    constexpr uint32_t kWidth = Tile::kSwizzle;
    constexpr uint32_t kMode = kWidth == 128 ? 1 : kWidth == 64 ? 2 : kWidth == 32 ? 3 : 0;
    constexpr bool kSwapsStrides = kMode == 0 && !kIsKMajor;
    constexpr uint32_t kLeadingBytes = kSwapsStrides ? 8 * kWidth : Tile::kPanelBytes;
    constexpr uint32_t kStrideBytes = kSwapsStrides ? Tile::kPanelBytes : 8 * kWidth;
    const uint32_t offset =
        kIsKMajor ? 32 * step / kWidth * Tile::kPanelBytes + 32 * step % kWidth : step * kStepDepth * kWidth;
    const uint32_t low = (tile.address & 0x3FFFF) / 16 + (kLeadingBytes / 16 << 16) + offset / 16;
    return uint64_t(kStrideBytes / 16 | kMode << 30) << 32 | low;
  }
};

template <class Tile>
TREADLE_DEVICE SharedOperand<Tile, ptx::Major::kMN> transposed(Tile tile) {
  return {tile};
}

namespace detail {

template <class T, int... kShape>
TREADLE_DEVICE SharedOperand<SharedTile<T, kShape...>, ptx::Major::kK> as_operand(
    const SharedTile<T, kShape...>& tile) {
  return {tile};
}

template <class Tile, ptx::Major kMajor>
TREADLE_DEVICE SharedOperand<Tile, kMajor> as_operand(const SharedOperand<Tile, kMajor>& operand) {
  return operand;
}

template <class T, int kDepth>
TREADLE_DEVICE const RegisterOperand<T, kDepth>& as_operand(const RegisterOperand<T, kDepth>& operand) {
  return operand;
}

template <class Sums, class A, class B>
TREADLE_DEVICE void issue_step(Sums& sums, const A& a, const B& b, int step, bool accumulate) {
  static_assert(A::kExtent == kFragmentRows && B::kExtent == Sums::kColumns && A::kDepth == B::kDepth);
  using ElementA = typename A::Element;
  using ElementB = typename B::Element;
  if constexpr (kIsSame<A, RegisterOperand<ElementA, A::kDepth>>)
    ptx::wgmma<ElementA, ElementB, B::kMajor>(sums.values, a.steps[step], b.descriptor(step), accumulate);
  else
    ptx::wgmma<ElementA, ElementB, A::kMajor, B::kMajor>(sums.values, a.descriptor(step), b.descriptor(step),
                                                         accumulate);
}

}  // namespace detail

template <int kColumns, class T>
TREADLE_DEVICE void pin(Accumulator<kColumns, T>& accumulator) {
#pragma unroll
  for (int i = 0; i < accumulator.kRegisters; ++i) ptx::pin(accumulator[i]);
}

template <class T, int kDepth>
TREADLE_DEVICE void pin(RegisterOperand<T, kDepth>& operand) {
#pragma unroll
  for (int i = 0; i < 4 * operand.kSteps; ++i) ptx::pin(operand.steps[i / 4][i % 4]);
}

template <class Fragment, int kCount>
TREADLE_DEVICE void pin(Fragment (&fragments)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) pin(fragments[i]);
}

// A batch is fence, any number of issues, commit. Name the accumulators and register operands that it uses.
template <class... Fragments>
TREADLE_DEVICE void fence(Fragments&... fragments) {
  (pin(fragments), ...);
  ptx::wgmma_fence();
}

// One instruction: the 32 bytes of K at `step`.
template <class Sums, class A, class B>
TREADLE_DEVICE void issue_step(Sums& sums, const A& a, const B& b, int step, bool accumulate = true) {
  detail::issue_step(sums, detail::as_operand(a), detail::as_operand(b), step, accumulate);
}

// All of K. Unless `accumulate`, the product replaces the accumulator, which then needs no initial value.
template <class Sums, class A, class B>
TREADLE_DEVICE void issue(Sums& sums, const A& a, const B& b, bool accumulate = true) {
#pragma unroll
  for (int step = 0; step < decltype(detail::as_operand(b))::kSteps; ++step)
    wgmma::issue_step(sums, a, b, step, accumulate || step > 0);
}

TREADLE_DEVICE void commit() { ptx::wgmma_commit(); }

// Waits for all but the newest kPending batches. Name the fragments that are read or rewritten next.
template <int kPending, class... Fragments>
TREADLE_DEVICE void wait(Fragments&... fragments) {
  ptx::wgmma_wait<kPending>();
  (pin(fragments), ...);
}

// A batch of one product: sums = a * b^T, plus the old sums if `keep`.
template <class Sums, class A, class B>
TREADLE_DEVICE void accumulate(Sums& sums, const A& a, const B& b, bool keep = true) {
  fence(sums);
  issue(sums, a, b, keep);
  commit();
}

// Pinning a register operand keeps its computation from sinking below the fence, which would serialise the batch.
template <class Sums, class T, int kDepth, class B>
TREADLE_DEVICE void accumulate(Sums& sums, RegisterOperand<T, kDepth>& a, const B& b, bool keep = true) {
  pin(a);
  accumulate(sums, static_cast<const RegisterOperand<T, kDepth>&>(a), b, keep);
}

template <class Sums, class A, class B>
TREADLE_DEVICE void multiply(Sums& sums, A&& a, const B& b) {
  accumulate(sums, a, b, false);
}

}  // namespace treadle::kernels::wgmma
