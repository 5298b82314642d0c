// What the tuned forward and backward engines share: getting tensors to and from the tensor cores.
#pragma once

#include "engines/attention/binding.h"
#include "kernels/attention/hopper/params.h"

namespace treadle::attention {

namespace hopper = device::hopper;

inline constexpr int kVectorBytes = 16;
inline constexpr int kWarpgroupRows = 64;
inline constexpr int kWarpgroupThreads = 128;
inline constexpr int kLargestHead = 256;
inline constexpr double kBytesPerMicrosecond = 2.9e6;
/// What the estimate of each further variant of a kernel grows by, where the cost model cannot tell them apart.
inline constexpr double kHandicapOfRank = 0.02;

/// One warpgroup's StagingTile.
inline constexpr int kStagingBytes = kWarpgroupRows * 128;

/// The 16-bit type that these tensors have, or that they all convert to exactly, if there is one.
std::optional<Dtype> common_16_bit_type(std::initializer_list<const TokenTensor*> tensors);

/// Why the Hopper kernels cannot run the problem, whatever its types; empty if they can.
std::string obstacle(const Attention& anchor);

/// Whether TMA can read the tensor as it lies.
bool is_readable(const TokenTensor& tensor);

/// Lays out a step's scratch memory, and copies into it the tensors that TMA cannot read as they are.
class Scratch {
 public:
  explicit Scratch(int64_t batches) : batches_(batches) {}

  Address allocate(int64_t bytes);
  TokenTensor allocate(Dtype dtype, const Dims& dims);
  /// Replaces `tensor` by a copy unless it has this type and whole aligned vectors in its rows.
  void make_readable(TokenTensor& tensor, const SequenceLengths& lengths, Dtype dtype);

  int64_t bytes() const { return bytes_; }
  void append_copies(std::vector<Action>& actions) const;

 private:
  struct Copy {
    TokenTensor from, to;
    SequenceLengths lengths;
  };

  int64_t batches_;
  int64_t bytes_ = 0;
  std::vector<Copy> copies_;
};

/// A tile of `columns` features of `rows` tokens in `heads` heads.
struct Box {
  int columns, rows;
  int heads = 1;
};

/// `tensor` has passed through Scratch::make_readable, and `tokens` has been filled from it.
void fill_map(Binder& binder, hopper::ClippedMap& member, device::Tokens& tokens, const TokenTensor& tensor, Box box);

/// A policy of kernels/attention/hopper/store.cuh, and the alignment in bytes that it relies on.
struct Store {
  std::string policy;
  int alignment;
};

Store store_for(const TokenTensor& tensor);

/// Finishes the tiles that a forward kernel of so many blocks has split. `arguments` are those of `params`.
KernelCall merge_call(const AttentionForward& anchor, const hopper::ForwardLaunch& params, Arguments arguments,
                      int64_t blocks);

/// A time for the cost model.
double roofline_microseconds(double flops, double bytes, const Target& target);

}  // namespace treadle::attention
