#include "ptx/memory.cuh"

#include <algorithm>
#include <cstring>

#include "models/models.h"

namespace treadle::kernels::ptx {

using namespace emulator;

void model::read_global(const void* pointer, int bytes) { check_global(pointer, bytes, bytes, Access::kRead); }
void model::write_global(void* pointer, int bytes) { check_global(pointer, bytes, bytes, Access::kWrite); }

void model::poll(const void* pointer) {
  emulator::poll(
      [&] { return concat("a change of the global word at ", pointer, ", which holds ", get<int32_t>(pointer)); });
}

uint32_t shared_base() { return current->block->rank << kRankShift | kSharedBase; }

uint32_t map_to_rank(uint32_t address, int rank) { return uint32_t(rank) << kRankShift | address % (1u << kRankShift); }

const void* model::read_shared(uint32_t address, int bytes) { return own_block(address).shared.read(address, bytes); }
void* model::write_shared(uint32_t address, int bytes) {
  return own_block(address).shared.write(address, bytes, *current);
}
const void* model::read_cluster(uint32_t address, int bytes) {
  return cluster_block(address).shared.read(address, bytes);
}
void* model::write_cluster(uint32_t address, int bytes) {
  return cluster_block(address).shared.write(address, bytes, *current);
}

uint32_t atomic_add_shared(uint32_t address, uint32_t value) {
  const uint32_t old = load_shared<uint32_t>(address);
  store_shared(address, old + value);
  return old;
}

void model::store_cluster_async(uint32_t address, const void* value, int bytes, uint32_t cluster_barrier) {
  Block& block = cluster_block(address);
  if (&cluster_block(cluster_barrier) != &block) fault("st.async writes to one block and signals another");
  Mbarrier& barrier = find_mbarrier(block, cluster_barrier);
  std::array<uint8_t, kChunkBytes> data;
  std::memcpy(data.data(), value, bytes);
  block.shared.begin_copy(address, bytes, "st.async");
  barrier.copies.push_back([=, &block, &barrier] {
    block.shared.land_copy(address, data.data(), bytes, nullptr);
    count_bytes(barrier, bytes);
  });
}

namespace {

template <class IsDue>
void land_small_copies(Thread& thread, IsDue is_due) {
  std::vector<SmallCopy>& copies = thread.small_copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && is_due(*copy); ++copy)
    thread.block->shared.land_copy(copy->destination, copy->data.data(), copy->bytes, &thread);
  copies.erase(copies.begin(), copy);
}

}  // namespace

void model::copy_async(uint32_t destination, const void* source, int bytes, int source_bytes) {
  if (source_bytes < 0 || source_bytes > bytes) fault("cp.async of ", bytes, " bytes cannot read ", source_bytes);
  SmallCopy copy{current->small_copies_issued++, current->small_copy_groups, destination, uint32_t(bytes), {}};
  if (source_bytes > 0) {
    check_global(source, source_bytes, bytes, Access::kRead);
    std::memcpy(copy.data.data(), source, source_bytes);
  }
  own_block(destination).shared.begin_copy(destination, bytes, "cp.async");
  current->small_copies.push_back(copy);
}

void copy_async_commit() { ++current->small_copy_groups; }

void model::copy_async_wait(int pending) {
  land_small_copies(*current, [&](const SmallCopy& copy) { return copy.group < current->small_copy_groups - pending; });
}

void copy_async_arrive(uint32_t address) {
  Mbarrier& barrier = find_mbarrier(own_block(address), address);
  barrier.copies.push_back([&barrier, &thread = *current, issued = current->small_copies_issued] {
    land_small_copies(thread, [&](const SmallCopy& copy) { return copy.number < issued; });
    arrive(barrier);
  });
}

namespace {

struct MatrixAccess {
  uint32_t* registers;
  int count;
  uint32_t row_address;
  bool transposed;
};

// Calls move(element in a register, element in shared memory) for every element of the matrices.
template <class LocateRow, class Move>
void pair_up_elements(Warp& warp, LocateRow locate_row, Move move) {
  require_whole_warp(warp, warp.instruction);
  const MatrixAccess& first = first_arguments<MatrixAccess>(warp);
  for (int matrix = 0; matrix < first.count; ++matrix) {
    for (int row = 0; row < 8; ++row) {
      const int lane = 8 * matrix + row;
      const uint32_t address = arguments_of<MatrixAccess>(warp, lane).row_address;
      auto* elements = locate_row(own_block(address).shared, address, warp.lanes[lane]);
      for (int column = 0; column < 8; ++column) {
        const int position = first.transposed ? 8 * column + row : 8 * row + column;
        uint32_t& pair = arguments_of<MatrixAccess>(warp, position / 2).registers[matrix];
        move(reinterpret_cast<uint8_t*>(&pair) + position % 2 * 2, elements + 2 * column);
      }
    }
  }
}

}  // namespace

void model::load_matrices(uint32_t* registers, int count, uint32_t row_address, bool transposed) {
  MatrixAccess access{registers, count, row_address, transposed};
  converge("ldmatrix", &access, [](Warp& warp) {
    pair_up_elements(
        warp, [](SharedMemory& shared, uint32_t address, Thread&) { return shared.read(address, kChunkBytes); },
        [](uint8_t* in_register, const uint8_t* in_shared) { std::memcpy(in_register, in_shared, 2); });
  });
}

void model::store_matrices(const uint32_t* registers, int count, uint32_t row_address, bool transposed) {
  MatrixAccess access{const_cast<uint32_t*>(registers), count, row_address, transposed};
  converge("stmatrix", &access, [](Warp& warp) {
    pair_up_elements(
        warp,
        [](SharedMemory& shared, uint32_t address, Thread& lane) { return shared.write(address, kChunkBytes, lane); },
        [](const uint8_t* in_register, uint8_t* in_shared) { std::memcpy(in_shared, in_register, 2); });
  });
}

}  // namespace treadle::kernels::ptx
