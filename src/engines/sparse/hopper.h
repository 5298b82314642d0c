// What the Hopper engines over gathered keys share.
#pragma once

#include "engines/attention/hopper.h"
#include "engines/sparse/binding.h"
#include "kernels/sparse/hopper/params.h"

namespace treadle::attention::listed {

/// Q, K and V as the kernels' tiles hold them.
struct Operands {
  Dtype type;
  int features, value_features;
  bool shares_values;            ///< V is the start of K.
  int64_t key_size, value_size;  ///< Of the tensors, where the others are the tiles'.

  /// Replaces the tensors that cannot be gathered as they are by copies. They have a common_16_bit_type.
  Operands(Attention& attention, Scratch& scratch);

  static int tile_bytes(int rows, int columns) { return 2 * rows * columns; }
  /// Of a KeyRing, with its barriers.
  int stage_bytes(int keys) const {
    return tile_bytes(keys, features + (shares_values ? 0 : value_features)) + 4 * keys + 16;
  }

  StructWriter config() const;
  /// Tells each call how well they must be aligned.
  static void require_vectors(Binder& binder, device::Problem& params, const Attention& attention);
};

/// The most heads that divide a group and fit a tile.
hopper::Packing packing_of(const Attention& attention, bool has_one_query);

/// Why no such kernel can run the problem; empty if one may.
std::string gather_obstacle(const Attention& attention, int64_t slots);

/// What each of two blocks on an SM may have.
inline int half_of_shared_memory(const Target& target) {
  constexpr int kReservedBytes = 1024;
  return (target.shared_bytes_per_block - kReservedBytes) / 2;
}

/// `plan` has candidate(target) and emit().
template <class Plan>
Candidate candidate_of(const std::shared_ptr<Plan>& plan, const Target& target) {
  Candidate candidate = plan->candidate(target);
  candidate.numerical_notes |= notes_of(NumericalNote_t::TENSOR_CORE);
  candidate.emit = [plan] { return plan->emit(); };
  return candidate;
}

}  // namespace treadle::attention::listed
