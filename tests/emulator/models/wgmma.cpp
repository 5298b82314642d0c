// Issuing a wgmma only records it, takes the accumulator's values and poisons its registers. Shared memory is read, and
// the registers are filled, when the warp waits. Each warp computes its own 16 rows.
#include "ptx/wgmma.cuh"

#include <algorithm>
#include <cstring>

#include "models/models.h"
#include "models/tensor_core.h"

namespace treadle::emulator {
namespace {

constexpr int kWarpgroupWarps = 4;
constexpr uint32_t kInFlightBits = 0x7FC0FFEE;  // A NaN that arithmetic does not produce from numbers.

struct Accumulator {
  explicit Accumulator(int columns) : columns(columns) {}

  int columns;
  int products = 0;  // In flight.
  std::array<uint32_t*, kLanes> registers = {};
  SumColumn sums[kMostColumns];
};

struct Product {
  const model::WgmmaShape* shape;
  bool a_is_shared;
  uint64_t a, b;
  bool accumulate;
  int group;
  AsyncReader reader;
  std::list<Accumulator>::iterator accumulator;
  uint8_t a_bytes[kWarpRows * kStepBytes] = {};
};

class Descriptor {
 public:
  explicit Descriptor(uint64_t bits)
      : start_(field(bits, 0)),
        leading_(field(bits, 16)),
        stride_(field(bits, 32)),
        width_(bits >> 62 ? 256 >> (bits >> 62) : 16) {
    if (bits & ~0xC0003FFF3FFF3FFF)
      fault("the wgmma descriptor ", Hex{bits}, " has a reserved bit or a base offset set");
  }

  // Copies rows `first` to `first + extent` of M or N into a dense matrix of the same major.
  void read(uint8_t* matrix, Major major, uint32_t first, uint32_t extent, const AsyncReader& reader) const {
    SharedMemory& shared = current->block->shared;
    const auto append = [&](uint32_t offset) {
      std::memcpy(matrix, shared.read_chunk(swizzle(start_ + offset, width_), reader), kChunkBytes);
      matrix += kChunkBytes;
    };
    const bool swizzled = width_ > kChunkBytes;
    if (major == Major::kK) {
      for (uint32_t row = first; row < first + extent; ++row) {
        append(row / 8 * stride_ + row % 8 * width_);
        append(row / 8 * stride_ + row % 8 * width_ + (swizzled ? kChunkBytes : leading_));
      }
    } else {
      const uint32_t k_stride = swizzled ? stride_ : leading_;
      const uint32_t panel_stride = swizzled ? leading_ : stride_;
      const int width_bits = std::countr_zero(width_);
      for (uint32_t k = 0; k < 16; ++k)
        for (uint32_t byte = 2 * first; byte < 2 * (first + extent); byte += kChunkBytes)
          append(k / 8 * k_stride + k % 8 * width_ + (byte >> width_bits) * panel_stride + (byte & (width_ - 1)));
    }
  }

 private:
  static uint32_t field(uint64_t bits, int shift) { return (bits >> shift & 0x3FFF) * 16; }

  uint32_t start_, leading_, stride_, width_;
};

void take_registers(Accumulator& accumulator, int lane, uint32_t* registers) {
  accumulator.registers[lane] = registers;
  for (int i = 0; i < accumulator.columns / 2; ++i) sum_of(accumulator.sums, lane, i) = registers[i];
  std::fill_n(registers, accumulator.columns / 2, kInFlightBits);
}

void return_registers(Accumulator& accumulator) {
  const int count = accumulator.columns / 2;
  for (int lane = 0; lane < kLanes; ++lane) {
    uint32_t* registers = accumulator.registers[lane];
    if (std::count(registers, registers + count, kInFlightBits) != count)
      fault("an accumulator was written, or went out of scope, while its wgmma was in flight");
    for (int i = 0; i < count; ++i) registers[i] = sum_of(accumulator.sums, lane, i);
  }
}

void compute(Product& product) {
  const model::WgmmaShape& shape = *product.shape;
  static uint8_t b_bytes[kMostColumns * kStepBytes];
  const uint32_t first_row = current->index / kLanes % kWarpgroupWarps * kWarpRows;
  if (product.a_is_shared)
    Descriptor(product.a).read(product.a_bytes, shape.major_a, first_row, kWarpRows, product.reader);
  Descriptor(product.b).read(b_bytes, shape.major_b, 0, shape.columns, product.reader);
  SumColumn* sums = product.accumulator->sums;
  if (!product.accumulate) std::fill_n(sums, shape.columns, SumColumn{});
  multiply_add(sums, shape.columns, {shape.type_a, shape.major_a, product.a_bytes},
               {shape.type_b, shape.major_b, b_bytes});
}

}  // namespace

// A warp's products in flight. Lanes issue without waiting for each other: the first to reach an instruction records
// it.
struct WgmmaQueue {
  uint64_t completed = 0;
  std::deque<Product> products;
  std::list<Accumulator> accumulators;

  uint64_t issued() const { return completed + products.size(); }

  std::list<Accumulator>::iterator accumulator_at(const void* registers, int columns) {
    auto found =
        std::ranges::find(accumulators, registers, [](const Accumulator& a) { return a.registers[current->lane()]; });
    if (found == accumulators.end()) found = accumulators.emplace(found, columns);
    if (found->columns != columns) fault("wgmmas of different shapes share an accumulator without a wait between them");
    ++found->products;
    return found;
  }

  void complete_oldest() {
    Product& product = products.front();
    compute(product);
    if (--product.accumulator->products == 0) {
      return_registers(*product.accumulator);
      accumulators.erase(product.accumulator);
    }
    products.pop_front();
    ++completed;
  }
};

void require_products_done(const Block& block) {
  const auto issued = [&](size_t warp) {
    return warp < block.warps.size() && block.warps[warp].products ? block.warps[warp].products->issued() : 0;
  };
  for (size_t warp = 0; warp < block.warps.size(); ++warp) {
    if (issued(warp) == 0) continue;
    if (!block.warps[warp].products->products.empty()) fault("warp ", warp, " exits with a wgmma in flight");
    for (size_t other = 1; other < kWarpgroupWarps; ++other)
      if (issued(warp ^ other) != issued(warp))
        fault("warp ", warp, " issued ", issued(warp), " wgmmas, but warp ", warp ^ other, " of its warpgroup ",
              issued(warp ^ other));
  }
}

}  // namespace treadle::emulator

namespace treadle::kernels::ptx {

using namespace emulator;

void model::wgmma(const WgmmaShape& shape, void* d, const uint32_t* a_registers, uint64_t a, uint64_t b,
                  bool accumulate) {
  Warp& warp = *current->warp;
  if (!warp.products) warp.products = std::make_shared<WgmmaQueue>();
  WgmmaQueue& queue = *warp.products;
  if (current->products_issued == queue.issued())
    queue.products.push_back({&shape, !a_registers, a, b, accumulate, current->product_groups,
                              issue_async_read("a wgmma"), queue.accumulator_at(d, shape.columns)});

  Product& product = queue.products[current->products_issued++ - queue.completed];
  if (product.shape != &shape || product.a != a || product.b != b || product.accumulate != accumulate)
    fault("the lanes of a warp disagree about the shape, the descriptors or the accumulate flag of a wgmma");
  const int lane = current->lane();
  if (a_registers) place_a_registers(product.a_bytes, lane, a_registers);
  if (!product.accumulator->registers[lane]) take_registers(*product.accumulator, lane, static_cast<uint32_t*>(d));
}

void wgmma_commit() { ++current->product_groups; }

void model::wgmma_wait(int pending) {
  converge("wgmma_wait", &pending, [](Warp& warp) {
    require_whole_warp(warp, "wgmma_wait");
    if (!warp.products) return;
    WgmmaQueue& queue = *warp.products;
    for (int lane = 0; lane < kLanes; ++lane)
      if (warp.lanes[lane].products_issued != queue.issued())
        fault("lane ", lane, " skipped a wgmma that its warp issued");
    const int due_groups = current->product_groups - first_arguments<int>(warp);
    const auto is_due = [&] { return !queue.products.empty() && queue.products.front().group < due_groups; };
    if (is_due()) defer();
    while (is_due()) queue.complete_oldest();
  });
}

}  // namespace treadle::kernels::ptx
