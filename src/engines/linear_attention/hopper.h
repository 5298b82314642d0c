// What Hopper's forward and backward engines of linear attention share.
#pragma once

#include "engines/attention/hopper.h"
#include "engines/linear_attention/binding.h"
#include "kernels/linear_attention/hopper/params.h"

namespace treadle::linear {

namespace hopper = device::hopper;

/// Why the chunked kernels cannot take the problem with these further tensors of tokens; empty if they can.
std::string obstacle(const Recurrence& recurrence, std::initializer_list<View> others);

/// One walk along the sequences.
struct Walk {
  View values;
  std::optional<View> result, first_state, last_state;
  std::optional<Address> chunk_states;
};

/// How blocks walk.
struct ScanOptions {
  int slices = 1;       ///< Of a state, in each block.
  bool solves = false;  ///< They make the chunks' records themselves.
};

/// A problem in chunks, and its scratch memory.
class Chunked {
 public:
  Chunked(const Recurrence& recurrence, const Target& target);

  hopper::Shape shape() const { return shape_; }
  int slices() const { return static_cast<int>(ceil_div(recurrence_.rows, hopper::kSlice)); }
  int64_t slots() const;
  /// Whether the chunks are full enough for scratch memory to be in proportion to the tokens.
  bool fills_its_chunks() const;
  /// An estimate for so many walks along each sequence, which move `bytes` in all.
  double walk_microseconds(ScanOptions options, int walks, double bytes) const;
  int scan_shared_bytes(ScanOptions options) const;

  /// The tensor, or a copy if TMA cannot read it.
  View readable(const View& view);
  View allocate_tokens(int64_t features);
  Address allocate_for_chunks(int64_t bytes_each) {
    return scratch_.allocate(slots() * recurrence_.heads * bytes_each);
  }
  void allocate_records() { records_ = allocate_for_chunks(shape_.record_bytes()); }
  int64_t scratch_bytes() const { return scratch_.bytes(); }

  /// The copies, and the kernel that writes the records if there are any.
  std::vector<Action> preparations() const;
  KernelCall scan(ScanOptions options, const Walk& forward, const std::optional<Walk>& reverse = {}) const;

  // For the call of a kernel.
  void fill_problem(Binder& binder, hopper::ChunkedProblem& member, int64_t heads_per_block) const;
  void fill_map(Binder& binder, hopper::MappedTokens& member, const View& view) const;
  StructWriter config() const;

 private:
  KernelCall prepare() const;
  int64_t scan_blocks(ScanOptions options) const;
  int scan_stages(ScanOptions options) const;
  void fill_pass(Binder& binder, hopper::Pass& member, const Walk& walk, bool states_are_aligned) const;

  const Recurrence& recurrence_;
  hopper::Shape shape_;
  int shared_bytes_, sm_count_;
  attention::Scratch scratch_{1};
  View q_, k_;
  std::optional<Address> records_;
};

}  // namespace treadle::linear
