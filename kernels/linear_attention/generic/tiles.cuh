// The next few tokens of a sequence, which are fetched while the generic kernel works on those before.
#pragma once

#include "fusion/fusion.cuh"
#include "linear_attention/sequences.cuh"
#include "primitives/shared.cuh"

namespace treadle::kernels::linear {

inline constexpr int kGenericWarps = GenericShape::kThreads / kWarpThreads;

/// The tokens of one head of a sequence, in the order in which they are taken.
struct Walk {
  int head, first, step, length;

  TREADLE_DEVICE int token(int position) const { return first + position * step; }
};

/// A warp takes whole tokens. Calls `visit(i, token)` for its i-th of a tile, if that is among the first `count`.
template <int kTokens, class Visit>
TREADLE_DEVICE void for_each_own_token(int count, Visit visit) {
#pragma unroll
  for (int i = 0; i < kTokens / kGenericWarps; ++i) {
    const int token = i * kGenericWarps + ptx::thread_index() / kWarpThreads;
    if (token < count) visit(i, token);
  }
}

TREADLE_DEVICE int own_feature(int j) { return j * kWarpThreads + ptx::lane_index(); }

/// kFeatures features of kTokens tokens, on their way through registers to shared memory.
template <class T, class Real, int kFeatures, int kTokens>
class TokenTile {
 public:
  TREADLE_DEVICE TokenTile(SharedAllocator& allocator, const Tokens& tensor, int first_feature)
      : shared_(allocator.take<Shared>()), tensor_(tensor), first_feature_(first_feature) {}

  /// The warp's i-th token, which is `token` of the tensor.
  TREADLE_DEVICE void fetch(int i, int token, int head) {
    if constexpr (kIsPresent<T>) {
      const int first = first_feature_ + own_feature(0);
      const void* start = byte_of<T>(tensor_.data, tensor_.offset_of(token, head) + first * tensor_.feature_stride);
#pragma unroll
      for (int j = 0; j < kPerLane; ++j) {
        const bool exists = first + j * kWarpThreads < tensor_.features;
        held_[i][j] = exists ? load_element<T>(start, j * kWarpThreads * tensor_.feature_stride) : T{};
      }
    }
  }

  template <class Values>
  TREADLE_DEVICE void hold(int i, const Values& values) {
#pragma unroll
    for (int j = 0; j < kPerLane; ++j) held_[i][j] = values[j];
  }

  /// Stores `function` of the warp's i-th token, which is `token` of the tile.
  template <bool kNormalizes = false, class Function>
  TREADLE_DEVICE void publish(int i, int token, Function function) const {
    if constexpr (kIsPresent<T>) {
      const auto values = make_vec<kPerLane>([&](int j) { return convert<Real>(held_[i][j]); });
      Real factor = 1;
      if constexpr (kNormalizes) {
        Real squares = 0;
#pragma unroll
        for (int j = 0; j < kPerLane; ++j) squares += values[j] * values[j];
        factor = ptx::rsqrt(reduce_lanes(squares, [](Real a, Real b) { return a + b; }) + Real(kLengthEpsilon));
      }
#pragma unroll
      for (int j = 0; j < kPerLane; ++j) {
        if (own_feature(j) < kFeatures) shared_.store(token * kFeatures + own_feature(j), function(values[j] * factor));
      }
    }
  }

  TREADLE_DEVICE Real at(int token, int feature) const { return shared_.load(token * kFeatures + feature); }

  /// Neighbouring features, from a multiple of their number.
  TREADLE_DEVICE Vec<Real, GenericShape::kVector> vector_at(int token, int feature) const {
    Pieces<Real, GenericShape::kVector> raw;
    const uint32_t address = shared_.address_of(token * kFeatures + feature);
#pragma unroll
    for (int i = 0; i < raw.kCount; ++i)
      raw.pieces[i] = ptx::load_shared<typename decltype(raw)::Type>(address + i * raw.kBytes);
    return raw.values();
  }

 private:
  static constexpr int kPerWarp = kTokens / kGenericWarps;
  static constexpr int kPerLane = ceil_div(kFeatures, kWarpThreads);
  using Shared = SharedArray<Real, kIsPresent<T> ? kTokens * kFeatures : 0>;

  Shared shared_;
  const Tokens& tensor_;
  int first_feature_;
  T held_[kPerWarp][kPerLane];
};

struct NoGates {
  static constexpr int kRank = 0;
  using OperandSpecs = TypeList<>;
};

/// The operands of a function, from the kIndex-th on, at kCount points.
template <class Function, int kCount, int kIndex = 0, bool = kIndex == Function::OperandSpecs::kSize>
struct HeldOperands {
  ElementAt<Function, kIndex> values[kCount];
  HeldOperands<Function, kCount, kIndex + 1> rest;

  template <int kWanted>
  TREADLE_DEVICE auto& at() {
    if constexpr (kWanted == kIndex)
      return values;
    else
      return rest.template at<kWanted>();
  }
};
template <class Function, int kCount, int kIndex>
struct HeldOperands<Function, kCount, kIndex, true> {};

/// Computes a token's strength and kFeatures log decays. All operands are fetched before any is used, so they cost one
/// trip to memory together.
template <class Function, class Real, int kFeatures, int kTokens>
class ComputedGates {
 public:
  TREADLE_DEVICE void fetch(int i, int token, int head, const Operands<Function>& operands, int features) {
    for_each_index<Function::OperandSpecs::kSize>([&](auto index) {
      constexpr int kIndex = decltype(index)::kValue;
#pragma unroll
      for (int j = 0; j < kPerLane; ++j) {
        const Point<3> point{{token, head, kFeatures == 1 ? 0 : min(own_feature(j), features - 1)}, true};
        tokens_[i].held.template at<kIndex>()[j] = read_at<kIndex>(operands, point);
      }
    });
  }

  /// As if the tiles had fetched them.
  template <class DecayTile, class StrengthTile>
  TREADLE_DEVICE void evaluate(int i, DecayTile& log_decays, StrengthTile& strengths) {
    Function::run(tokens_[i]);
    log_decays.hold(i, tokens_[i].results[0]);
    strengths.hold(i, tokens_[i].results[1]);
  }

 private:
  static constexpr int kPerLane = ceil_div(kFeatures, kWarpThreads);

  struct Io {
    HeldOperands<Function, kPerLane> held;
    Vec<Real, kPerLane> results[2];

    template <int kIndex>
    TREADLE_DEVICE auto read() {
      return make_vec<kPerLane>([&](int j) { return held.template at<kIndex>()[j]; });
    }
    template <int kIndex, class Values>
    TREADLE_DEVICE void yield(const Values& values) {
      results[kIndex] = broadcast<kPerLane>(values);
    }
  };

  Io tokens_[kTokens / kGenericWarps];
};

}  // namespace treadle::kernels::linear
