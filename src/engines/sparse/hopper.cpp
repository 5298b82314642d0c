#include "engines/sparse/hopper.h"

#include <algorithm>
#include <bit>

namespace treadle::attention::listed {
namespace {

bool lie_together(const TokenTensor& a, const TokenTensor& b) {
  const View &x = a.view, &y = b.view;
  const bool have_same_rows = x.buffer == y.buffer && x.offset == y.offset && x.dtype == y.dtype &&
                              reduced(x.dims, axis_bit(kFeatureAxis)) == reduced(y.dims, axis_bit(kFeatureAxis)) &&
                              same_layout(y.dims, x.strides, y.strides);
  const bool have_same_pages =
      a.page_table && b.page_table ? lie_together(*a.page_table, *b.page_table) : a.page_table == b.page_table;
  return have_same_rows && a.offsets == b.offsets && a.offset_multiplier == b.offset_multiplier && have_same_pages;
}

int columns_for(const TokenTensor& tensor) { return static_cast<int>(round_up(tensor.features(), gpu::kPanelColumns)); }

}  // namespace

Operands::Operands(Attention& attention, Scratch& scratch)
    : type(common_16_bit_type({&attention.q, &attention.k, &attention.v}).value_or(Dtype::kFloat16)),
      features(columns_for(attention.k)),
      value_features(columns_for(attention.v)),
      shares_values(attention.v.features() <= attention.k.features() && lie_together(attention.k, attention.v)),
      key_size(attention.k.features()),
      value_size(attention.v.features()) {
  scratch.make_readable(attention.q, attention.queries, type);
  scratch.make_readable(attention.k, attention.keys, type);
  if (shares_values) {
    const int64_t count = attention.v.features();
    attention.v = attention.k;
    attention.v.view.dims[kFeatureAxis] = count;
  } else {
    scratch.make_readable(attention.v, attention.keys, type);
  }
}

StructWriter Operands::config() const {
  StructWriter config("Config");
  config.type("Element", type).constant("kFeatures", features).constant("kValueFeatures", value_features);
  config.constant("kFillsTiles", key_size == features && value_size == value_features);
  return config.constant("kSharesValues", shares_values);
}

void Operands::require_vectors(Binder& binder, device::Problem& params, const Attention& attention) {
  binder.point(params.q.data, attention.q.view.address(), kVectorBytes);
  binder.point(params.k.data, attention.k.view.address(), kVectorBytes);
  binder.point(params.v.data, attention.v.view.address(), kVectorBytes);
}

hopper::Packing packing_of(const Attention& attention, bool has_one_query) {
  auto heads = static_cast<int>(std::min<int64_t>(attention.heads_per_group(), kWarpgroupRows));
  while (attention.heads_per_group() % heads != 0) --heads;
  return {heads, static_cast<int>(std::bit_width(static_cast<unsigned>((has_one_query ? kWarpgroupRows : heads) - 1)))};
}

std::string gather_obstacle(const Attention& attention, int64_t slots) {
  constexpr int kMostFeatures = 576;
  if (!common_16_bit_type({&attention.q, &attention.k, &attention.v})) {
    return format("Q, K and V are {}, {} and {}, but each must be fp8 or the same 16-bit type",
                  name_of(attention.q.view.dtype), name_of(attention.k.view.dtype), name_of(attention.v.view.dtype));
  }
  for (const TokenTensor* tensor : {&attention.k, &attention.v}) {
    if (tensor->features() > 0 && tensor->features() <= kMostFeatures) continue;
    return format("tensor '{}' has a head size of {}, and the most is {}", tensor->view.name, tensor->features(),
                  kMostFeatures);
  }
  if (slots == 0 || volume(attention.score_dims()) == 0) return "there are no scores";
  return {};
}

}  // namespace treadle::attention::listed
