// A load reads global memory when it is issued, and lands when a thread waits on its barrier. A store reads shared
// memory when its thread waits for that, and writes global memory at the full wait or, without one, when the grid ends.
#include "ptx/tma.cuh"

#include <algorithm>
#include <cstring>
#include <optional>

#include "machine/tensor_map.h"
#include "models/formats.h"
#include "models/models.h"

namespace treadle::emulator {
namespace {

constexpr uint32_t kBoxAlignment = 128;

using Bytes = std::vector<uint8_t>;

// Bytes that are contiguous in global memory, and their offset in the unswizzled box.
struct Run {
  uint8_t* global;
  uint32_t offset;
  uint32_t bytes;
};

struct Transfer {
  uint32_t bytes;
  uint32_t alignment;  // In shared memory.
  uint32_t swizzle_bytes = kChunkBytes;
  std::vector<Run> runs = {};
  CUtensorMapDataType type = CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
  bool fills_with_nan = false;
};

const TiledMap& decode(model::Box box) {
  const auto* bytes = reinterpret_cast<const std::byte*>(&box.map);
  const bool is_parameter = launch->params.data() <= bytes && bytes < launch->params.data() + launch->params.size();
  if (!is_parameter && !global_memory.is_device_pointer(bytes))
    fault("the tensor map is a copy; TMA needs the one in the kernel's parameter, or one in global memory");
  if (!is_parameter) check_global(bytes, sizeof box.map, alignof(kernels::TensorMap), Access::kRead);
  const auto& map = reinterpret_cast<const TiledMap&>(box.map);
  if (map.magic != TiledMap::kMagic) fault("the tensor map was never encoded");
  if (map.rank != box.rank) fault("a tensor map of rank ", int(map.rank), " is given ", box.rank, " coordinates");
  return map;
}

// The start of a row of the box in global memory, unless the row lies outside the tensor.
std::optional<uint8_t*> locate_row(const TiledMap& map, const int* at, uint32_t row) {
  uint8_t* start = map.base;
  for (int axis = 1; axis < map.rank; row /= map.box[axis++]) {
    const int64_t coordinate = at[axis] + int64_t(row % map.box[axis]) * map.steps[axis];
    if (coordinate < 0 || uint64_t(coordinate) >= map.extents[axis]) return std::nullopt;
    start += coordinate * map.strides[axis];
  }
  return start;
}

Transfer box_transfer(model::Box box, Access access) {
  const TiledMap& map = decode(box);
  const int64_t element_bytes = map.strides[0];
  if (box.at[0] * element_bytes % kChunkBytes != 0)
    fault("a TMA box starts at byte ", box.at[0] * element_bytes, " of a row, which is not a multiple of 16");
  if (access == Access::kWrite && *std::min_element(box.at, box.at + box.rank) < 0)
    fault("a TMA store has a negative coordinate");

  uint32_t rows = 1;
  for (int axis = 1; axis < map.rank; ++axis) rows *= map.box[axis];
  const uint32_t row_bytes = map.box[0] * element_bytes;
  Transfer transfer{rows * row_bytes, kBoxAlignment, map.swizzle_bytes, {}, map.type, map.fills_with_nan};

  const int64_t first = std::max(box.at[0], 0);
  // Stores clip only whole chunks, so they overrun a row that ends within one.
  const int64_t extent = kernels::round_up(map.extents[0], access == Access::kWrite ? kChunkBytes / element_bytes : 1);
  const int64_t end = std::min(int64_t(box.at[0]) + map.box[0], extent);
  for (uint32_t row = 0; row < rows && first < end; ++row) {
    const std::optional<uint8_t*> start = locate_row(map, box.at, row);
    if (!start) continue;
    const Run run{*start + first * element_bytes, uint32_t(row * row_bytes + (first - box.at[0]) * element_bytes),
                  uint32_t((end - first) * element_bytes)};
    check_global(run.global, run.bytes, kChunkBytes, access);
    transfer.runs.push_back(run);
  }
  return transfer;
}

Transfer plain_transfer(uint32_t bytes) {
  if (bytes == 0 || bytes % kChunkBytes != 0) fault("a bulk copy moves a positive multiple of 16 bytes, not ", bytes);
  return {bytes, kChunkBytes};
}

Transfer plain_transfer(const void* global, uint32_t bytes, Access access) {
  Transfer transfer = plain_transfer(bytes);
  check_global(global, bytes, kChunkBytes, access);
  transfer.runs.push_back({static_cast<uint8_t*>(const_cast<void*>(global)), 0, bytes});
  return transfer;
}

// Unlike cvt, TMA sends ties to even.
void round_to_tf32(Bytes& box) {
  using TensorFloat32 = MiniFloat<8, 10, 0x3FBFF, true, false>;
  for (size_t i = 0; i < box.size(); i += sizeof(float))
    model::put(&box[i], TensorFloat32::encode(model::get<float>(&box[i])) << 13);
}

// The box as it will lie in shared memory at `destination`.
Bytes read_global(const Transfer& transfer, uint32_t destination) {
  Bytes box(transfer.bytes);
  if (transfer.fills_with_nan)
    for (uint32_t i = 0; i < transfer.bytes; ++i) box[i] = i % 2 ? 0x7F : 0xF7;
  for (const Run& run : transfer.runs) std::memcpy(&box[run.offset], run.global, run.bytes);
  if (transfer.type == CU_TENSOR_MAP_DATA_TYPE_TFLOAT32) round_to_tf32(box);
  for (uint32_t offset = 0; offset < transfer.bytes; offset += kChunkBytes) {
    const uint32_t partner = swizzle(destination + offset, transfer.swizzle_bytes) - destination;
    if (partner > offset) std::swap_ranges(&box[offset], &box[offset] + kChunkBytes, &box[partner]);
  }
  return box;
}

Bytes read_shared(SharedMemory& shared, uint32_t source, const Transfer& transfer, const AsyncReader& reader) {
  Bytes box(transfer.bytes);
  for (uint32_t offset = 0; offset < transfer.bytes; offset += kChunkBytes)
    std::memcpy(&box[offset], shared.read_chunk(swizzle(source + offset, transfer.swizzle_bytes), reader), kChunkBytes);
  return box;
}

// `contents` gives the bytes when they land.
template <class Contents>
void begin_load(uint32_t destination, uint32_t barrier_address, const Transfer& transfer, Contents contents) {
  Block& block = cluster_block(destination);
  if (&cluster_block(barrier_address) != &block) fault("a TMA load writes to one block and signals another");
  Mbarrier& barrier = find_mbarrier(block, barrier_address);
  block.shared.locate(destination, transfer.bytes, transfer.alignment, "a TMA load");
  block.shared.begin_copy(destination, transfer.bytes, "a TMA load");
  barrier.copies.push_back([destination, &block, &barrier, contents = std::move(contents)] {
    const Bytes& bytes = contents();
    block.shared.land_copy(destination, bytes.data(), bytes.size(), nullptr);
    count_bytes(barrier, bytes.size());
  });
}

void load_from_global(uint32_t destination, uint32_t barrier, const Transfer& transfer) {
  cluster_block(destination).shared.locate(destination, transfer.bytes, transfer.alignment, "a TMA load");
  begin_load(destination, barrier, transfer,
             [bytes = read_global(transfer, destination)]() -> const Bytes& { return bytes; });
}

using Writer = void (*)(uint8_t* global, const uint8_t* data, uint32_t bytes);

void overwrite(uint8_t* global, const uint8_t* data, uint32_t bytes) { std::memcpy(global, data, bytes); }

template <class T>
void add(uint8_t* global, const uint8_t* data, uint32_t bytes) {
  for (uint32_t i = 0; i < bytes; i += sizeof(T)) {
    const T x = model::get<T>(global + i), y = model::get<T>(data + i);
    if constexpr (std::is_arithmetic_v<T>)
      model::put(global + i, x + y);
    else
      model::put(global + i,
                 uint16_t(Format<T>::encode(double(Format<T>::decode(x.bits)) + Format<T>::decode(y.bits))));
  }
}

Writer adder(CUtensorMapDataType type) {
  switch (type) {
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT32: return add<float>;
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT16: return add<kernels::Float16>;
    case CU_TENSOR_MAP_DATA_TYPE_BFLOAT16: return add<kernels::BFloat16>;
    case CU_TENSOR_MAP_DATA_TYPE_INT32:
    case CU_TENSOR_MAP_DATA_TYPE_UINT32: return add<uint32_t>;
    case CU_TENSOR_MAP_DATA_TYPE_UINT64: return add<uint64_t>;
    default: fault("TMA cannot add elements of CUtensorMapDataType ", int(type));
  }
}

void begin_store(uint32_t source, Transfer transfer, bool adds) {
  SharedMemory& shared = own_block(source).shared;
  shared.locate(source, transfer.bytes, transfer.alignment, "a TMA store");
  const Writer write = adds ? adder(transfer.type) : overwrite;
  struct State {
    Transfer transfer;
    Bytes box = {};
  };
  const auto state = std::make_shared<State>(State{std::move(transfer)});
  current->bulk_stores.push_back({
      .group = current->bulk_groups,
      .read =
          [state, source, &shared, reader = issue_async_read("a TMA store")] {
            state->box = read_shared(shared, source, state->transfer, reader);
          },
      .write =
          [state, write] {
            for (const Run& run : state->transfer.runs) write(run.global, &state->box[run.offset], run.bytes);
          },
  });
}

}  // namespace

void retire_stores(Block& block) {
  for (Thread& thread : block.threads) {
    for (BulkStore& store : thread.bulk_stores) {
      if (store.read)
        fault("the block exits while a TMA store of ", thread.name(),
              " may still read its shared memory: it needs bulk_commit and bulk_wait_read");
      launch->unawaited_writes.push_back(std::move(store.write));
    }
  }
}

}  // namespace treadle::emulator

namespace treadle::kernels::ptx {

using namespace emulator;

void model::tma_load(uint32_t destination, Box box, uint32_t barrier) {
  load_from_global(destination, barrier, box_transfer(box, Access::kRead));
}

void model::tma_load_multicast(uint32_t destination, Box box, uint32_t barrier, uint16_t ranks) {
  const Transfer transfer = box_transfer(box, Access::kRead);
  for_each_lane(
      ranks, [&](int rank) { load_from_global(map_to_rank(destination, rank), map_to_rank(barrier, rank), transfer); });
}

void model::tma_store(Box box, uint32_t source, bool add) {
  begin_store(source, box_transfer(box, Access::kWrite), add);
}

void model::bulk_load(uint32_t destination, const void* source, uint32_t bytes, uint32_t barrier) {
  load_from_global(destination, barrier, plain_transfer(source, bytes, Access::kRead));
}

void bulk_copy_to_cluster(uint32_t cluster_destination, uint32_t source, uint32_t bytes, uint32_t cluster_barrier) {
  const Transfer transfer = plain_transfer(bytes);
  begin_load(cluster_destination, cluster_barrier, transfer,
             [=, &sender = own_block(source), reader = issue_async_read("a bulk copy")] {
               if (sender.live_threads == 0)
                 fault("block ", sender.index, " exited while a bulk copy from its shared memory was in flight");
               return read_shared(sender.shared, source, transfer, reader);
             });
}

void bulk_store(void* destination, uint32_t source, uint32_t bytes) {
  begin_store(source, plain_transfer(destination, bytes, Access::kWrite), false);
}

void bulk_reduce_add(float* destination, uint32_t source, uint32_t bytes) {
  begin_store(source, plain_transfer(destination, bytes, Access::kWrite), true);
}

void bulk_commit() { ++current->bulk_groups; }

void model::bulk_wait(int pending, bool until_written) {
  std::vector<BulkStore>& stores = current->bulk_stores;
  const auto due = std::ranges::partition_point(
      stores, [&](const BulkStore& store) { return store.group < current->bulk_groups - pending; });
  if (due == stores.begin()) return;
  defer();
  for (auto store = stores.begin(); store != due; ++store) {
    if (store->read) store->read();
    store->read = nullptr;
    if (until_written) store->write();
  }
  if (until_written) stores.erase(stores.begin(), due);
}

}  // namespace treadle::kernels::ptx
