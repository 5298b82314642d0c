// From an attention anchor to the parameters and the source of its kernels.
#pragma once

#include "engines/attention/functions.h"
#include "engines/engine.h"
#include "graph/anchors/attention.h"
#include "kernels/attention/params.h"

namespace treadle::attention {

namespace device = kernels::attention;

/// Fills the members of one parameter struct, and notes those that each call supplies.
class Binder {
 public:
  template <class Params>
  explicit Binder(Params& params) : params_(std::as_bytes(std::span(&params, 1))) {}

  template <class T>
  void point(T*& member, Address address, int alignment) {
    arguments_.bind_pointer(offset_of(static_cast<const void*>(&member)), address, alignment);
  }
  void map(kernels::TensorMap& member, TensorMapSpec spec) {
    arguments_.bind_tensor_map(offset_of(&member), std::move(spec));
  }

  /// `alignment` is what the kernel relies on beyond that of an element.
  void fill(device::Tokens& member, const TokenTensor& tensor, int alignment = 1);
  void fill(device::Tokens& member, const std::optional<TokenTensor>& tensor);
  void fill(device::KeyTokens& member, const TokenTensor& tensor, int64_t query_heads, int alignment = 1);
  void fill(device::Lengths& member, const SequenceLengths& lengths);
  void fill(device::Problem& member, const Attention& anchor);
  void fill(device::ForwardProblem& member, const AttentionForward& anchor);
  void fill(device::BackwardProblem& member, const AttentionBackward& anchor);

  /// With the struct as it is now.
  Arguments arguments() const;

 private:
  size_t offset_of(const void* member) const { return static_cast<const std::byte*>(member) - params_.data(); }

  std::span<const std::byte> params_;
  Arguments arguments_;
};

/// `kernel` is a template in the namespace treadle::kernels::attention that takes Config.
KernelSource source_of(std::string_view name, std::string_view header, std::string_view kernel,
                       const std::string& definitions);

/// What runs before any GPU engine's own kernels: amax outputs are cleared, and rng_dump is written.
std::vector<Action> preliminaries(const Attention& anchor);

/// A GPU engine's offer, allowing for the atomic additions of AttentionBackward::sums_d_score.
Offer with_sums_noted(const AttentionBackward& anchor, Offer offer);

/// In bytes, as if every sequence were as long as it can be.
double bytes_of(const TokenTensor& tensor, const SequenceLengths& lengths, int64_t batches);

}  // namespace treadle::attention
