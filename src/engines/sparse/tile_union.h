// Plans the kernels in the frame of kernels/sparse/hopper/tile_union.cuh.
#pragma once

#include "engines/sparse/hopper.h"

namespace treadle::attention::listed {

class TileUnion {
 public:
  enum class Task : uint8_t { kForward, kQueryGradient };

  static bool suits(const Attention& attention, const KeyLists& lists);

  /// `attention` has been through `operands`, and outlives this, as `lists` does.
  TileUnion(Task task, const Attention& attention, const KeyLists& lists, const Operands& operands,
            const Target& target);

  int shared_bytes() const { return resident_bytes() + stages_ * stage_bytes(); }
  double microseconds() const;
  StructWriter config() const;
  Launch launch() const;

  /// After the problem has been filled.
  template <class Problem>
  void fill(Binder& binder, gpu::UnionLaunch<Problem>& params) const {
    Operands::require_vectors(binder, params, attention_);
    fill_map(binder, params.key_map, params.k, attention_.k, {gpu::kPanelColumns, kWarpgroupRows});
    fill_map(binder, params.value_map, params.v, attention_.v, {gpu::kPanelColumns, kWarpgroupRows});
    params.runs = static_cast<int>(runs());
    params.run_queries = run_queries();
  }

 private:
  int row_columns() const { return std::max(operands_.features, operands_.value_features); }
  int stage_bytes() const {
    return Operands::tile_bytes(kWarpgroupRows, operands_.features + operands_.value_features);
  }
  int resident_bytes() const;
  int run_queries() const;
  int64_t runs() const { return query_runs(attention_, lists_, run_queries()); }

  Task task_;
  const Attention& attention_;
  const KeyLists& lists_;
  Operands operands_;
  int sm_count_;
  int warps_, stages_;
};

}  // namespace treadle::attention::listed
