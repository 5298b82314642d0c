#include "engines/attention/hopper.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <utility>

#include "engines/attention/block_lists.h"
#include "engines/portable.h"

namespace treadle::attention {
namespace {

using device::RepackProblem;
using hopper::ClippedMap;

/// In bytes, of the start of every row; 0 unless the features are contiguous and fill that alignment too. Ragged
/// offsets are taken to be as aligned as the rows.
int row_alignment(const TokenTensor& tensor) {
  const View& view = tensor.view;
  if (view.strides[kFeatureAxis] != 1) return 0;
  const auto row_bytes = static_cast<uint64_t>(treadle::bytes_of(view.dtype, tensor.features()));
  const AxisSet ignored = axis_bit(kFeatureAxis) | (tensor.offsets ? axis_bit(kBatchAxis) : 0);
  return std::min(view.alignment(ignored), 1 << std::countr_zero(row_bytes | kVectorBytes));
}

/// The strides that a ClippedMap is given. An axis of extent 1 may have any in the tensor.
struct MapStrides {
  int64_t head, token;
  int shift_log2;

  explicit MapStrides(const TokenTensor& tensor) {
    const View& view = tensor.view;
    const int64_t vector = kVectorBytes / treadle::bytes_of(view.dtype);
    const auto stride = [&](int axis) { return view.dims[axis] == 1 ? vector : view.strides[axis]; };
    head = stride(kHeadAxis);
    token = stride(kTokenAxis);
    shift_log2 =
        std::countr_zero(static_cast<uint64_t>(tensor.offsets ? vector : token | stride(kBatchAxis) | 1 << 20));
  }
};

}  // namespace

bool is_readable(const TokenTensor& tensor) {
  if (row_alignment(tensor) < kVectorBytes) return false;
  const MapStrides strides(tensor);
  const int64_t token_bytes = treadle::bytes_of(tensor.view.dtype, strides.token);
  const int64_t last_shift = (span_of(tensor.view.dims, tensor.view.strides) + strides.token) >> strides.shift_log2;
  return strides.head > 0 && token_bytes > 0 && token_bytes < ClippedMap::kWrapBytes &&
         (tensor.offsets || last_shift < std::numeric_limits<int>::max());
}

std::optional<Dtype> common_16_bit_type(std::initializer_list<const TokenTensor*> tensors) {
  std::optional<Dtype> common;
  for (const TokenTensor* tensor : tensors) {
    const Dtype dtype = tensor->view.dtype;
    if (is_fp8(dtype)) continue;
    if (!is_16_bit_float(dtype) || common.value_or(dtype) != dtype) return std::nullopt;
    common = dtype;
  }
  return common.value_or(Dtype::kFloat16);
}

std::string obstacle(const Attention& anchor) {
  for (const TokenTensor* tensor : {&anchor.q, &anchor.v}) {
    if (tensor->features() <= kLargestHead) continue;
    return format("tensor '{}' has a head size of {}, and the most is {}", tensor->view.name, tensor->features(),
                  kLargestHead);
  }
  if (volume(anchor.score_dims()) == 0) return "there are no scores";
  const int64_t tokens = std::max(anchor.queries.capacity, anchor.keys.capacity);
  if (anchor.batches() * anchor.heads() > std::numeric_limits<int>::max() / 2 / ceil_div(tokens, kWarpgroupRows)) {
    return "it has too many tiles to number with 32 bits";
  }
  if (anchor.block_map && !BlockListPlan::fits(anchor)) return "it has too many blocks to number with 32 bits";
  return {};
}

Address Scratch::allocate(int64_t bytes) {
  constexpr int kAlignment = 256;
  const Address address{kScratch, bytes_};
  bytes_ += round_up(bytes, kAlignment);
  return address;
}

TokenTensor Scratch::allocate(Dtype dtype, const Dims& dims) {
  const int64_t offset = allocate(treadle::bytes_of(dtype, volume(dims))).offset / treadle::bytes_of(dtype);
  return {View{.dtype = dtype, .offset = offset, .dims = dims, .strides = row_major_strides(dims)}};
}

void Scratch::make_readable(TokenTensor& tensor, const SequenceLengths& lengths, Dtype dtype) {
  if (tensor.view.dtype == dtype && is_readable(tensor)) return;
  const int64_t features = round_up(tensor.features(), kVectorBytes / treadle::bytes_of(dtype));
  TokenTensor copy = allocate(dtype, {batches_, tensor.heads(), lengths.capacity, features});
  copy.view.dims[kFeatureAxis] = tensor.features();
  copies_.push_back({std::exchange(tensor, copy), copy, lengths});
}

void Scratch::append_copies(std::vector<Action>& actions) const {
  constexpr int kVectorsPerThread = 4;
  for (const auto& [from, to, lengths] : copies_) {
    const auto vector_bytes = static_cast<int>(treadle::bytes_of(from.view.dtype, RepackProblem::kFeaturesPerThread));
    const bool is_aligned = row_alignment(from) >= vector_bytes;
    const int64_t vectors = lengths.capacity * ceil_div(from.features(), RepackProblem::kFeaturesPerThread);
    RepackProblem params{
        .heads = static_cast<int>(from.heads()),
        .features = static_cast<int>(from.features()),
        .blocks_per_sequence = static_cast<int>(ceil_div(vectors, kVectorsPerThread * RepackProblem::kThreads))};
    Binder binder(params);
    binder.fill(params.from, from, from.heads(), is_aligned ? vector_bytes : 1);
    binder.fill(params.to, to, kVectorBytes);
    binder.fill(params.lengths, lengths);
    StructWriter config("Config");
    config.type("From", from.view.dtype).type("To", to.view.dtype).constant("kIsAligned", is_aligned);
    actions.emplace_back(KernelCall{source_of("attention_repack", "repack.cuh", "Repack", config.str()),
                                    {.blocks = batches_ * params.heads * params.blocks_per_sequence,
                                     .threads = RepackProblem::kThreads,
                                     .starts_early = true,
                                     .arguments = binder.arguments()}});
  }
}

void fill_map(Binder& binder, ClippedMap& member, device::Tokens& tokens, const TokenTensor& tensor, Box box) {
  const MapStrides strides(tensor);
  const Dtype dtype = tensor.view.dtype;
  const int64_t element_bytes = treadle::bytes_of(dtype);
  const int swizzle = 1 << std::countr_zero(static_cast<uint64_t>(box.columns * element_bytes | 128));
  tokens.token_stride = strides.token;
  member.shift_log2 = strides.shift_log2;
  member.box_rows = box.rows;
  if (tensor.page_table) member.page_rows = kernels::Divisor::of(tensor.view.dims[kTokenAxis]);
  binder.map(member.map, {.base = tensor.view.address(),
                          .dtype = dtype,
                          .dims = {tensor.features(), tensor.heads(), ClippedMap::kRows,
                                   std::numeric_limits<int>::max(), ClippedMap::kRows + 1},
                          .strides = {1, strides.head, strides.token, int64_t{1} << strides.shift_log2,
                                      ClippedMap::kWrapBytes / element_bytes - strides.token},
                          .box = {swizzle / element_bytes, box.heads, box.rows, 1, 1},
                          .swizzle_bytes = swizzle,
                          .l2_promotion_bytes = 256});
}

Store store_for(const TokenTensor& tensor) {
  const Dtype dtype = tensor.view.dtype;
  const int alignment = row_alignment(tensor);
  const auto pair_bytes = static_cast<int>(treadle::bytes_of(dtype, 2));
  const auto policy = [&](std::string_view name) { return format("{}<{}>", name, kernel_type(dtype)); };
  if (is_16_bit_float(dtype) && alignment >= kVectorBytes) return {policy("VectorStore"), kVectorBytes};
  if (bits_of(dtype) >= 8 && alignment >= pair_bytes) return {policy("PairStore"), pair_bytes};
  return {policy("ElementStore"), 1};
}

KernelCall merge_call(const AttentionForward& anchor, const hopper::ForwardLaunch& params, Arguments arguments,
                      int64_t blocks) {
  const Functions functions{.scalars = &anchor.scalars};
  StructWriter config =
      StructWriter("Config").type("O", anchor.o.view.dtype).constant("kHasSoftmax", anchor.has_softmax);
  return {source_of("attention_merge", "hopper/merge.cuh", "Merge", functions.source(config)),
          {.blocks = blocks * params.split.merge_blocks(params.queries.capacity, params.packing.log2),
           .threads = hopper::SplitWorkspace::kMergeThreads,
           .starts_early = true,
           .arguments = functions.appended_to(std::move(arguments))}};
}

double roofline_microseconds(double flops, double bytes, const Target& target) {
  constexpr double kLaunchMicroseconds = 8;
  constexpr double kFlopsPerSmMicrosecond = 5.4e6, kPortableShareOfPeak = 0.6;
  const double rate =
      target.is_hopper() ? kFlopsPerSmMicrosecond : kPortableShareOfPeak * mma_flops_per_sm_microsecond(target);
  return kLaunchMicroseconds + std::max(flops / (rate * target.sm_count), bytes / kBytesPerMicrosecond);
}

}  // namespace treadle::attention
