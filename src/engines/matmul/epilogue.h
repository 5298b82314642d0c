// How the Hopper kernel reaches the operands of a step's body, and its share of the step's reductions.
#pragma once

#include "engines/fusion.h"
#include "engines/matmul/problem.h"

namespace treadle::products {

class EpiloguePlan {
 public:
  /// The problem must outlive it.
  explicit EpiloguePlan(const Problem& problem);

  int shared_bytes(int load_buffers, int store_buffers) const {
    return load_bytes_ * load_buffers + store_bytes_ * store_buffers;
  }
  bool stages_loads() const { return load_bytes_ > 0; }
  /// That a thread needs to keep one chunk of every staged store.
  int chunk_registers() const { return store_bytes_ / (kConsumerWarps * 32 * int{sizeof(uint32_t)}); }
  /// About how many instructions each point takes.
  int instructions() const { return instructions_; }
  /// A long body is compiled once, in a loop, and needs registers that the largest tiles do not leave.
  bool is_long() const;

  std::string source() const { return fusion_source("Body", body_, chooser()); }
  void bind(Binder& binder, HopperParams& params, bool has_tma = true) const;
  void append_operands(Arguments& arguments) const { treadle::append_operands(arguments, body_, chooser()); }

 private:
  enum class Access : uint8_t { kPerRow, kPerColumn, kStaged, kElements };

  Access access_for(const Operand& operand) const;
  ChooseAccess chooser() const;

  const Expression& body_;
  std::vector<Access> accesses_;
  int load_bytes_ = 0, store_bytes_ = 0;
  int instructions_ = 0;
};

/// Why the kernel cannot do the step's reductions and blocks; empty if it can.
std::string reduction_obstacle(const Step& step, const Problem& problem);

/// The partial results that the kernel leaves in the scratch memory, and the launches that finish them.
class Partials {
 public:
  Partials(const Step& step, const Problem& problem, int tile_columns, const Target& target);

  /// They take the start of the scratch memory once the product is done, so the partial results lie beyond that.
  int64_t finishing_bytes() const { return finishing_bytes_; }
  int64_t bytes() const { return bytes_; }
  double microseconds() const { return microseconds_; }

  /// The list of kernels/matmul/partials.cuh's types.
  std::string source() const;
  void bind(Binder& binder, HopperParams& params, int64_t scratch_offset) const;
  std::vector<Action> preparing_actions(int64_t scratch_offset) const;
  std::vector<Action> finishing_actions(int64_t scratch_offset) const;

 private:
  struct Entry {
    const Reduction* reduction;
    Reduction::Input input;
    std::string_view over;
    View view;
  };

  Step finishing_step(const Reduction& reduction, int64_t scratch_offset) const;

  const Step& step_;
  Target target_;
  bool may_skip_rows_;
  std::vector<Entry> entries_;
  int64_t bytes_ = 0, finishing_bytes_ = 0;
  double microseconds_ = 0;
};

}  // namespace treadle::products
