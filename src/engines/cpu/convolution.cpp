// Convolutions on the CPU: products of the filter, or of the result's gradient, with a block of windows at a time.
#include "engines/cpu/convolution.h"

#include "engines/cpu/map.h"
#include "engines/cpu/walker.h"
#include "engines/cpu/windows.h"
#include "engines/map/terms.h"
#include "support/parallel.h"

namespace treadle {
namespace cpu {
namespace {

using Pass = Convolution::Pass;

constexpr int64_t kBlock = 256;  ///< Of rows and of columns, so that a block stays in the second-level cache.
constexpr int64_t kTasks = 16;   ///< Fixed, so that the order of a sum does not depend on the number of threads.
constexpr int64_t kLargestImagePart = 1 << 22;

/// The extents of the matrices, and the cut of the weight gradient, which decides the scratch memory.
struct Sizes {
  explicit Sizes(const ConvolutionGeometry& geometry)
      : samples(geometry.image[0]),
        channels(geometry.image[1]),
        filters(geometry.filter[0]),
        taps(geometry.taps()),
        pixels(volume(spatial_dims(geometry.result))),
        image_pixels(volume(spatial_dims(geometry.image))),
        depth(geometry.filter[1] * taps),
        group_filters(filters / geometry.groups) {}

  Interval rows() const { return {0, channels * taps}; }
  Interval columns() const { return {0, samples * pixels}; }
  /// So many runs of the columns each give a weight gradient of their own.
  int64_t parts() const {
    return std::min(ceil_div(kTasks, ceil_div(rows().end, kBlock)), ceil_div(columns().end, kBlock));
  }

  int64_t samples, channels, filters, taps;
  int64_t pixels, image_pixels;  ///< Of one sample.
  int64_t depth, group_filters;  ///< The rows of the windows, and the filters, of one group.
};

/// Calls `visit(group, part)` for the parts of `range` in groups of `size`.
template <class Visit>
void for_each_group(Interval range, int64_t size, Visit visit) {
  for (int64_t group = range.begin / size; group * size < range.end; ++group)
    visit(group, Interval{std::max(range.begin, group * size), std::min(range.end, (group + 1) * size)});
}

/// Halves a block until there are enough tasks, given so many for each block.
int64_t block_for(int64_t extent, int64_t largest, int64_t smallest, int64_t tasks_each) {
  int64_t block = std::min(extent, largest);
  while (block >= 2 * smallest && tasks_each * ceil_div(extent, block) < 2 * thread_count()) block = ceil_div(block, 2);
  return block;
}

/// One thread's blocks. The scratch memory holds the filter as a row-major matrix of T, or the parts of its gradient.
template <class T>
class Worker {
 public:
  Worker(const Convolution& anchor, const Expression& epilogue, const Addresses& addresses)
      : anchor_(anchor),
        addresses_(addresses),
        sizes_(anchor.geometry),
        scratch_(reinterpret_cast<T*>(addresses[Address{}])),
        epilogue_(epilogue, addresses) {}

  void forward(Interval filters, Interval columns) {
    Windows windows(anchor_.geometry, anchor_.a.strides);
    const Interval all{filters.begin / sizes_.group_filters * sizes_.depth,
                       ceil_div(filters.end, sizes_.group_filters) * sizes_.depth};
    const int64_t width = columns.size();
    sums_.assign(filters.size() * width, T{});
    for (int64_t first = all.begin; first < all.end; first += kBlock) {
      const Interval rows = all.part(first, kBlock);
      read(windows, anchor_.a, rows, columns, windows_);
      for_each_group(rows, sizes_.depth, [&](int64_t group, Interval part) {
        const Interval own{std::max(filters.begin, filters_of(group).begin),
                           std::min(filters.end, filters_of(group).end)};
        add_product(filter(own, part), rows_of(windows_, rows, part), &sums_[(own.begin - filters.begin) * width],
                    width);
      });
    }
    for_each_group(columns, sizes_.pixels, [&](int64_t sample, Interval part) {
      for (int64_t filter = filters.begin; filter < filters.end; ++filter) {
        epilogue_.evaluate((sample * sizes_.filters + filter) * sizes_.pixels + part.begin % sizes_.pixels, part.size(),
                           &sums_[(filter - filters.begin) * width + part.begin - columns.begin]);
      }
    });
  }

  /// The gradients of the windows are added where they overlap, so no work is spent on what a stride skips.
  void data_gradient(Interval samples, Interval channels) {
    Dims dims = anchor_.geometry.image;
    dims[0] = samples.size();
    dims[1] = channels.size();
    Windows windows(anchor_.geometry, row_major_strides(dims)), pixels = Windows::of_pixels(anchor_.a);
    sums_.assign(volume(dims), T{});
    const Interval all_rows{channels.begin * sizes_.taps, channels.end * sizes_.taps};
    const Interval all_columns{samples.begin * sizes_.pixels, samples.end * sizes_.pixels};
    for (int64_t column = all_columns.begin; column < all_columns.end; column += kBlock) {
      const Interval columns = all_columns.part(column, kBlock), filters = filters_over(all_rows);
      read(pixels, anchor_.a, filters, columns, gradients_);
      for (int64_t row = all_rows.begin; row < all_rows.end; row += kBlock) {
        const Interval rows = all_rows.part(row, kBlock);
        windows_.assign(rows.size() * columns.size(), T{});
        for_each_group(rows, sizes_.depth, [&](int64_t group, Interval part) {
          add_product(filter(filters_of(group), part).transposed(), rows_of(gradients_, filters, filters_of(group)),
                      &windows_[(part.begin - rows.begin) * columns.size()], columns.size());
        });
        windows.add_to(sums_.data(), {rows.begin - all_rows.begin, rows.end - all_rows.begin},
                       {columns.begin - all_columns.begin, columns.end - all_columns.begin}, windows_);
      }
    }
    const int64_t count = channels.size() * sizes_.image_pixels;
    for (int64_t sample = samples.begin; sample < samples.end; ++sample) {
      epilogue_.evaluate((sample * sizes_.channels + channels.begin) * sizes_.image_pixels, count,
                         &sums_[(sample - samples.begin) * count]);
    }
  }

  void weight_gradient(int64_t part_index, Interval rows) {
    Windows windows(anchor_.geometry, anchor_.b.strides), pixels = Windows::of_pixels(anchor_.a);
    const int64_t blocks = ceil_div(sizes_.columns().end, kBlock), parts = sizes_.parts();
    const Interval filters = filters_over(rows);
    T* const sums = scratch_ + part_index * sizes_.filters * sizes_.depth;
    for (int64_t block = blocks * part_index / parts; block < blocks * (part_index + 1) / parts; ++block) {
      const Interval columns = sizes_.columns().part(block * kBlock, kBlock);
      read(windows, anchor_.b, rows, columns, windows_);
      read(pixels, anchor_.a, filters, columns, gradients_);
      for_each_group(rows, sizes_.depth, [&](int64_t group, Interval part) {
        add_product(rows_of(gradients_, filters, filters_of(group)), rows_of(windows_, rows, part).transposed(),
                    sums + offset_in_filter(filters_of(group), part), sizes_.depth);
      });
    }
  }

  void add_parts(Interval weights) {
    for (int64_t part = 1; part < sizes_.parts(); ++part) {
      const T* other = scratch_ + part * sizes_.filters * sizes_.depth;
      for (int64_t i = weights.begin; i < weights.end; ++i) scratch_[i] += other[i];
    }
    epilogue_.evaluate(weights.begin, weights.size(), scratch_ + weights.begin);
  }

 private:
  Interval filters_of(int64_t group) const {
    return {group * sizes_.group_filters, (group + 1) * sizes_.group_filters};
  }
  Interval filters_over(Interval rows) const {
    return {filters_of(rows.begin / sizes_.depth).begin, filters_of((rows.end - 1) / sizes_.depth).end};
  }

  int64_t offset_in_filter(Interval filters, Interval rows) const {
    return filters.begin * sizes_.depth + rows.begin % sizes_.depth;
  }
  MatrixView<T> filter(Interval filters, Interval rows) const {
    return {scratch_ + offset_in_filter(filters, rows), filters.size(), rows.size(), sizes_.depth};
  }

  void read(Windows& windows, const View& view, Interval rows, Interval columns, Aligned<T>& block) const {
    windows.read(view.dtype, addresses_[view.address()], rows, columns, block);
  }

  static MatrixView<T> rows_of(const Aligned<T>& block, Interval held, Interval wanted) {
    const int64_t width = std::ssize(block) / held.size();
    return {&block[(wanted.begin - held.begin) * width], wanted.size(), width, width};
  }

  const Convolution& anchor_;
  const Addresses& addresses_;
  const Sizes sizes_;
  T* const scratch_;
  Walker epilogue_;
  Aligned<T> windows_, gradients_, sums_;
};

template <class T>
void run(const Convolution& anchor, const Expression& epilogue, const Addresses& addresses) {
  const Sizes sizes(anchor.geometry);
  const auto for_each_task = [&](Interval outer, int64_t outer_block, Interval inner, int64_t inner_block, auto work) {
    const int64_t inners = ceil_div(inner.end, inner_block);
    parallel_for(ceil_div(outer.end, outer_block) * inners, 1, [&](int64_t begin, int64_t end) {
      Worker<T> worker(anchor, epilogue, addresses);
      for (int64_t task = begin; task < end; ++task) {
        work(worker, outer.part(task / inners * outer_block, outer_block),
             inner.part(task % inners * inner_block, inner_block));
      }
    });
  };
  if (anchor.pass == Pass::kForward) {
    constexpr int64_t kFewestFilters = 32;
    const int64_t filters = block_for(sizes.filters, kBlock, kFewestFilters, ceil_div(sizes.columns().end, kBlock));
    for_each_task(sizes.columns(), kBlock, {0, sizes.filters}, filters,
                  [](Worker<T>& worker, Interval columns, Interval own) { worker.forward(own, columns); });
  } else if (anchor.pass == Pass::kDataGradient) {
    const int64_t planes = ceil_div(kLargestImagePart, sizes.image_pixels);
    const int64_t samples = std::clamp<int64_t>(kBlock / sizes.pixels, 1, planes);
    const int64_t most = std::max<int64_t>(std::min(kBlock / sizes.taps, planes / samples), 1);
    const int64_t channels = block_for(sizes.channels, most, 1, ceil_div(sizes.samples, samples));
    for_each_task({0, sizes.samples}, samples, {0, sizes.channels}, channels,
                  [](Worker<T>& worker, Interval some, Interval own) { worker.data_gradient(some, own); });
  } else {
    const int64_t weights = sizes.filters * sizes.depth;
    std::fill_n(reinterpret_cast<T*>(addresses[Address{}]), sizes.parts() * weights, T{});
    for_each_task({0, sizes.parts()}, 1, sizes.rows(), kBlock,
                  [](Worker<T>& worker, Interval part, Interval rows) { worker.weight_gradient(part.begin, rows); });
    for_each_task({0, 1}, 1, {0, weights}, kBlock * kBlock,
                  [](Worker<T>& worker, Interval, Interval own) { worker.add_parts(own); });
  }
}

Offer offer(const Step& step, const Target& /*target*/) {
  const auto* anchor = step.anchor<Convolution>();
  if (anchor == nullptr) return {};
  if (!step.is_pointwise_after_anchor()) return decline("it takes a pointwise epilogue only");
  const ConvolutionGeometry& geometry = anchor->geometry;
  if (geometry.is_pointwise() && geometry.groups == 1 && anchor->a.strides[1] == 1)
    return decline("it is a plain matmul");
  const AxisList order = row_major_order(rank_of(geometry.image));
  return offer_of(step, {.run = with_sum_type(anchor->sum_dtype, []<class T>(T) { return &run<T>; }),
                         .filter_order = order,
                         .image_order = order,
                         .gradient_parts = Sizes(geometry).parts()});
}

std::vector<Action> emit(const Convolution& anchor, const Expression& body, const ConvolutionMethod& method) {
  const bool reads_filter = anchor.pass != Pass::kWeightGradient;
  std::vector<Action> actions;
  if (const Dims& dims = anchor.geometry.filter; reads_filter) {
    const View packed{.dtype = anchor.sum_dtype, .dims = dims, .strides = packed_strides(dims, method.filter_order)};
    actions.emplace_back(pointwise_call(map::copy_of(anchor.b, packed)));
  }
  const AxisList& order = reads_filter ? method.image_order : method.filter_order;
  actions.emplace_back(HostCall([runner = method.run, &anchor, epilogue = body.regroup({order}).expression](
                                    const Addresses& addresses) { runner(anchor, epilogue, addresses); }));
  return actions;
}

}  // namespace

Offer offer_of(const Step& step, ConvolutionMethod method) {
  const auto* anchor = step.anchor<Convolution>();
  const int64_t copies = anchor->pass == Pass::kWeightGradient ? method.gradient_parts : 1;
  return {{{.scratch_bytes = bytes_of(anchor->sum_dtype, copies * volume(anchor->geometry.filter)),
            .emit = [anchor, &step, method = std::move(method)] { return emit(*anchor, step.body, method); }}}};
}

}  // namespace cpu

extern const Engine kCpuConvolution{"cpu_convolution", Engine::Family::kCpu, cpu::offer};

}  // namespace treadle
