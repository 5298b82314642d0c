#include "runtime/executable.h"

#include <algorithm>
#include <array>
#include <bit>

#include "runtime/driver.h"
#include "support/error.h"

namespace treadle {
namespace {

constexpr int kTmaAlignment = 16;

CUtensorMapDataType tensor_map_type(Dtype dtype) {
  // The type matters only to reducing stores; everything else moves bits.
  switch (dtype) {
    case Dtype::kFloat32: return CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
    case Dtype::kFloat16: return CU_TENSOR_MAP_DATA_TYPE_FLOAT16;
    case Dtype::kBFloat16: return CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
    case Dtype::kInt32: return CU_TENSOR_MAP_DATA_TYPE_INT32;
    default: return bits_of(dtype) == 64 ? CU_TENSOR_MAP_DATA_TYPE_INT64 : CU_TENSOR_MAP_DATA_TYPE_UINT8;
  }
}

/// 0 for none, 1 for `smallest`, 2 for twice that: the order of the driver's enumerations.
int doubling_code(int bytes, int smallest) { return std::bit_width(static_cast<unsigned>(bytes / smallest)); }

/// With a stand-in address, which each call replaces.
kernels::TensorMap encode(const TensorMapSpec& spec) {
  constexpr size_t kMaxRank = 5;
  std::array<cuuint64_t, kMaxRank> dims{}, strides{};
  std::array<cuuint32_t, kMaxRank> box{}, steps{1, 1, 1, 1, 1};
  for (size_t axis = 0; axis < spec.dims.size(); ++axis) {
    dims.at(axis) = spec.dims[axis];
    strides[axis] = bytes_of(spec.dtype, spec.strides[axis]);
    box[axis] = spec.box[axis];
    if (!spec.steps.empty()) steps[axis] = spec.steps[axis];
  }
  kernels::TensorMap map{};
  TREADLE_CUDA(cuTensorMapEncodeTiled, reinterpret_cast<CUtensorMap*>(&map),
               spec.rounds_to_tf32 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 : tensor_map_type(spec.dtype),
               static_cast<cuuint32_t>(spec.dims.size()), reinterpret_cast<void*>(1 << 21), dims.data(), &strides[1],
               box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
               static_cast<CUtensorMapSwizzle>(doubling_code(spec.swizzle_bytes, 32)),
               static_cast<CUtensorMapL2promotion>(doubling_code(spec.l2_promotion_bytes, 64)),
               CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return map;
}

}  // namespace

Executable::Executable(std::vector<Command> commands, std::vector<Location> locations, size_t slot_count)
    : commands_(std::move(commands)), locations_(std::move(locations)), alignments_(slot_count + 1, 1) {
  const auto rely_on = [&](Address address, int alignment) {
    int& known = alignments_[locations_[address.buffer].slot + 1];
    known = std::max(known, alignment);
  };
  for (const Command& command : commands_) {
    if (const auto* fill = std::get_if<Fill>(&command.work)) rely_on(fill->address, sizeof(uint32_t));
    if (const auto* library = std::get_if<LibraryCall>(&command.work)) {
      for (const auto& [address, alignment] : library->alignments) rely_on(address, alignment);
    }
    const auto* call = std::get_if<KernelLaunch>(&command.work);
    if (call == nullptr) continue;
    const Arguments& arguments = call->launch.arguments;
    if (arguments.bytes().size() > Arguments::kMaxBytes || call->launch.blocks > INT32_MAX) {
      fail(Status::GRAPH_EXECUTION_PLAN_CREATION_FAILED,
           "kernel {} needs {} blocks and {} bytes of arguments, but a launch takes {} and {}", call->kernel->name(),
           call->launch.blocks, arguments.bytes().size(), INT32_MAX, Arguments::kMaxBytes);
    }
    for (const auto& pointer : arguments.pointers()) rely_on(pointer.address, pointer.alignment);
    for (const auto& map : arguments.maps()) rely_on(map.spec.base, kTmaAlignment);
  }
}

void Executable::load(int device) const {
  if (device == kCpuDevice || (ready_devices_.load(std::memory_order_acquire) >> device & 1) != 0) return;
  const std::scoped_lock lock(load_mutex_);
  const DeviceScope scope(device);
  std::vector<Loaded> loaded(commands_.size());
  for (size_t index = 0; index < commands_.size(); ++index) {
    if (const auto* call = std::get_if<KernelLaunch>(&commands_[index].work)) {
      loaded[index].kernel = call->kernel->load(device);
      for (const auto& map : call->launch.arguments.maps()) loaded[index].maps.push_back(encode(map.spec));
    }
  }
  if (ready_devices_ == 0) loaded_ = std::move(loaded);
  ready_devices_ |= uint64_t{1} << device;
}

void Executable::run(Context context, void* const* slots, void* workspace) const {
  std::optional<DeviceScope> scope;
  if (context.device != kCpuDevice) scope.emplace(context.device);
  load(context.device);
  for (size_t index = 0; index < commands_.size(); ++index) {
    const Command& command = commands_[index];
    const Addresses addresses(locations_.data(), slots, workspace, command.scratch_offset);
    if (const auto* call = std::get_if<KernelLaunch>(&command.work)) {
      issue(call->launch, loaded_[index], addresses, context.stream);
    } else if (const auto* fill = std::get_if<Fill>(&command.work)) {
      TREADLE_CUDA(cuMemsetD32Async, reinterpret_cast<CUdeviceptr>(addresses[fill->address]), fill->pattern,
                   static_cast<size_t>(fill->words), static_cast<CUstream>(context.stream));
    } else if (const auto* library = std::get_if<LibraryCall>(&command.work)) {
      library->enqueue(addresses, context.device, context.stream);
    } else {
      std::get<HostCall>(command.work)(addresses);
    }
  }
}

void Executable::issue(const Launch& launch, const Loaded& loaded, const Addresses& addresses, void* stream) {
  const Arguments& arguments = launch.arguments;
  alignas(kernels::TensorMap) std::array<std::byte, Arguments::kMaxBytes> bytes;
  std::ranges::copy(arguments.bytes(), bytes.begin());
  for (const auto& pointer : arguments.pointers()) {
    const std::byte* address = addresses[pointer.address];
    std::memcpy(&bytes[pointer.at], static_cast<const void*>(&address), sizeof(address));
  }
  for (const auto& value : arguments.values()) std::memcpy(&bytes[value.at], addresses[value.address], value.bytes);
  for (size_t index = 0; index < loaded.maps.size(); ++index) {
    const auto& map = arguments.maps()[index];
    std::memcpy(&bytes[map.at], &loaded.maps[index], sizeof(CUtensorMap));
    TREADLE_CUDA(cuTensorMapReplaceAddress, reinterpret_cast<CUtensorMap*>(&bytes[map.at]),
                 static_cast<void*>(addresses[map.spec.base]));
  }

  std::array<CUlaunchAttribute, 2> attributes{};
  CUlaunchConfig config{.gridDimX = static_cast<unsigned>(launch.blocks),
                        .gridDimY = 1,
                        .gridDimZ = 1,
                        .blockDimX = static_cast<unsigned>(launch.threads),
                        .blockDimY = 1,
                        .blockDimZ = 1,
                        .sharedMemBytes = static_cast<unsigned>(launch.shared_bytes),
                        .hStream = static_cast<CUstream>(stream),
                        .attrs = attributes.data()};
  if (launch.cluster > 1) {
    CUlaunchAttribute& attribute = attributes[config.numAttrs++];
    attribute.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attribute.value.clusterDim = {static_cast<unsigned>(launch.cluster), 1, 1};
  }
  if (launch.starts_early) {
    CUlaunchAttribute& attribute = attributes[config.numAttrs++];
    attribute.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attribute.value.programmaticStreamSerializationAllowed = 1;
  }
  void* parameter = bytes.data();
  TREADLE_CUDA(cuLaunchKernelEx, &config, static_cast<CUfunction>(loaded.kernel), &parameter, nullptr);
}

}  // namespace treadle
