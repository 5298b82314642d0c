// A kernel launch, complete but for the addresses that arrive with each call.
#pragma once

#include <cstddef>
#include <cstring>
#include <functional>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include "kernels/types.h"
#include "support/dims.h"
#include "support/dtype.h"

namespace treadle {

using BufferId = int;

/// The scratch memory of the step that is running: part of the workspace, uninitialised.
inline constexpr BufferId kScratch = 0;

struct Address {
  BufferId buffer = kScratch;
  int64_t offset = 0;  ///< Bytes.
};

/// A tiled TMA descriptor. Axes run from the innermost outwards, as the driver's do.
struct TensorMapSpec {
  Address base;
  Dtype dtype;
  Dims dims;
  Dims strides;  ///< In elements; the first is 1.
  Dims box;
  int swizzle_bytes = 128;  ///< 0, 32, 64 or 128.
  int l2_promotion_bytes = 128;
  bool rounds_to_tf32 = false;  ///< As it loads fp32, which the tensor cores would truncate.
  Dims steps;                   ///< Of a load that takes every so many elements of its box. Empty means all.
};

/// A kernel's one parameter. Append its members in order; each is placed as the compiler would place it.
class Arguments {
 public:
  struct PointerPatch {
    size_t at;
    Address address;
    int alignment;
  };
  struct ValuePatch {
    size_t at;
    Address address;
    int bytes;
  };
  struct MapPatch {
    size_t at;
    TensorMapSpec spec;
  };

  /// The driver's limit.
  static constexpr size_t kMaxBytes = 4096;

  /// Returns the member's offset, to which `offsetof` can be added for the calls below.
  template <class T>
    requires std::is_trivially_copyable_v<T>
  size_t append(const T& value) {
    const size_t at = round_up(bytes_.size(), alignof(T));
    bytes_.resize(at + sizeof(T));
    std::memcpy(&bytes_[at], &value, sizeof(T));
    return at;
  }

  /// A struct ends on a multiple of its alignment.
  void pad_to(size_t alignment) { bytes_.resize(round_up(bytes_.size(), alignment)); }

  /// `alignment` is what the kernel relies on. A call whose buffer falls short of it is refused before any launch.
  void bind_pointer(size_t at, Address address, int alignment) { pointers_.push_back({at, address, alignment}); }
  /// Copies bytes of host memory into the parameter.
  void bind_host_value(size_t at, Address address, int bytes) { values_.push_back({at, address, bytes}); }
  void bind_tensor_map(size_t at, TensorMapSpec spec) { maps_.push_back({at, std::move(spec)}); }

  std::span<const std::byte> bytes() const { return bytes_; }
  const std::vector<PointerPatch>& pointers() const { return pointers_; }
  const std::vector<ValuePatch>& values() const { return values_; }
  const std::vector<MapPatch>& maps() const { return maps_; }

 private:
  std::vector<std::byte> bytes_;
  std::vector<PointerPatch> pointers_;
  std::vector<ValuePatch> values_;
  std::vector<MapPatch> maps_;
};

struct Launch {
  int64_t blocks = 1;  ///< 0 launches nothing.
  int threads = 0;
  int cluster = 1;
  int shared_bytes = 0;
  /// Programmatic dependent launch, on the GPUs that have it. Every block must then pass griddepcontrol.wait before it
  /// touches global memory.
  bool starts_early = false;
  Arguments arguments;
};

/// Sets device memory to a 32-bit pattern.
struct Fill {
  Address address;
  int64_t words = 0;
  uint32_t pattern = 0;
};

/// Where a buffer lies: in one of the call's buffers, or in its workspace.
struct Location {
  static constexpr int kWorkspace = -1;
  int slot = kWorkspace;
  int64_t offset = 0;
};

/// The addresses of one call, as one step sees them.
class Addresses {
 public:
  Addresses(const Location* locations, void* const* slots, void* workspace, int64_t scratch_offset)
      : locations_(locations), slots_(slots), workspace_(workspace), scratch_offset_(scratch_offset) {}

  std::byte* operator[](Address address) const {
    const Location& location = locations_[address.buffer];
    void* base = location.slot == Location::kWorkspace ? workspace_ : slots_[location.slot];
    return static_cast<std::byte*>(base) + (address.buffer == kScratch ? scratch_offset_ : location.offset) +
           address.offset;
  }

 private:
  const Location* locations_;
  void* const* slots_;
  void* workspace_;
  int64_t scratch_offset_;
};

using HostCall = std::function<void(const Addresses&)>;

/// Work that another library puts on the stream.
struct LibraryCall {
  struct Reliance {
    Address address;
    int alignment;
  };

  std::string description;  ///< For explain().
  std::vector<Reliance> alignments;
  /// Called with a context on `device` current, from any thread, perhaps while the stream is being captured.
  std::function<void(const Addresses&, int device, void* stream)> enqueue;
};

}  // namespace treadle
