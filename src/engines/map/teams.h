// What the reduction and row engines share: a box with its kept axes together and its reduced ones, and the teams of
// threads that cover it. See kernels/map/team.cuh.
#pragma once

#include "engines/map/mapping.h"

namespace treadle::map {

/// Whether the operands' fastest axis is one of `reduced`.
Fastest fastest_of(const Expression& expression, AxisSet reduced);

/// How many values make up a reducer's state.
int state_parts(Reducer reducer);
int state_bytes(const Reduction::Input& input);

/// Gives the states that a kernel laid out over its regrouped axes the `dims` that those came from, in `order`.
void restore_axes(std::vector<View>& states, const Dims& dims, const AxisList& order);

struct TeamKernel {
  /// They have the same rank, and both have their axes in the order that `fastest` implies.
  Expression body, tail;
  Fastest fastest = Fastest::kReduced;
  int kept_rank = 1;
  std::vector<Reduction::Input> inputs;  ///< Yield i is input i.

  Mapping mapping;
  int teams = 1, members = 1, columns = 1;
  int64_t splits = 1;
  int tail_width = 1;
  /// Leaves every operand to the general path, so that one kernel serves whatever extents are 1.
  bool is_general = false;

  AxisSet reduced_axes() const;
  /// Both count runs on the side of the fastest axis.
  int64_t kept() const;
  int64_t reduced() const;
  /// Results that a thread works on at once.
  int results() const { return fastest == Fastest::kKept ? mapping.width : 1; }
  /// Whether threads can take `runs` each: see kStretchRuns.
  bool allows_runs(int runs) const;
  int runs_in_sector() const;
  int threads() const { return teams * members * columns; }
  /// Groups of blocks that have results of their own.
  int64_t tiles() const { return ceil_div(kept(), teams * columns); }

  /// Makes the tail store each part of each input's state in scratch memory. There are `count` states for every result
  /// of reducing `shared_axes`, which the kernel numbers along `axis`. The views returned have them on a new first
  /// axis.
  std::vector<View> store_states(int axis, AxisSet shared_axes, int64_t count, Launches& launches);

  StructWriter config(int blocks_per_sm, bool may_split) const;
  std::string definitions(const StructWriter& config) const;
  void append_shape(Arguments& arguments, int buffer_bytes) const;
  void append_box_and_operands(Arguments& arguments) const;

 private:
  ChooseAccess body_access() const;
  ChooseAccess tail_access() const;
};

}  // namespace treadle::map
