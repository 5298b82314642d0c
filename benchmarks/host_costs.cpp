// What a graph costs the host from C++: a new shape, and one `execute` beside a bare kernel launch.
//
//   c++ -O2 -std=c++17 host_costs.cpp -DTREADLE_LINKED -I<prefix>/include -I<cuda>/include -L<prefix>/lib -ltreadle
//   -lcuda
#include <cuda.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <treadle/treadle.hpp>

using namespace treadle;
using namespace treadle::graph;

namespace {

constexpr int64_t kWidth = 256, kHeads = 4, kHeadSize = 64, kMostRows = 2048;
constexpr int kShapes = 200, kRounds = 21;
// Few enough that the stream's queue never fills, which would make the host wait for the GPU.
constexpr int kCallsPerRound = 200;

constexpr const char* kEmptyKernel = ".version 7.0\n.target sm_80\n.address_size 64\n.entry empty() { ret; }";

void require(bool is_good, const char* message) {
  if (is_good) return;
  std::fprintf(stderr, "%s\n", message);
  std::exit(EXIT_FAILURE);
}

void check(const treadle::error_t& error) {
  require(error.is_good(), error.is_good() ? "" : error.get_message().c_str());
}
void check(CUresult result) { require(result == CUDA_SUCCESS, "a call of the CUDA driver failed"); }

/// Of `work(round)`, which starts on an idle GPU.
double median_microseconds(int rounds, const std::function<void(int)>& work) {
  std::vector<double> times;
  for (int round = 0; round < rounds; ++round) {
    check(cuCtxSynchronize());
    const auto start = std::chrono::steady_clock::now();
    work(round);
    times.push_back(std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count());
  }
  std::sort(times.begin(), times.end());
  return times[times.size() / 2];
}

template <class Call>
double call_microseconds(Call call) {
  const auto calls = [&](int /*round*/) {
    for (int index = 0; index < kCallsPerRound; ++index) call();
  };
  return median_microseconds(kRounds, calls) / kCallsPerRound;
}

/// A graph on buffers of zeros, which are large enough for any of its tensors.
struct Bound {
  Graph graph;
  std::unordered_map<TensorPtr, void*> pack;
  void* const* buffers = nullptr;

  TensorPtr bind(const TensorPtr& tensor) {
    pack.emplace(tensor, buffers[pack.size()]);
    return tensor;
  }
  TensorPtr input(const std::vector<int64_t>& dims) { return bind(graph.tensor(Tensor_attributes().set_dim(dims))); }
};

TensorPtr matmul_bias_gelu(Bound& b, int64_t rows) {
  const auto product = b.graph.matmul(b.input({1, rows, kWidth}), b.input({1, kWidth, kWidth}), Matmul_attributes());
  const auto sum =
      b.graph.pointwise(product, b.input({1, 1, kWidth}), Pointwise_attributes().set_mode(PointwiseMode_t::ADD));
  return b.graph.pointwise(sum, Pointwise_attributes().set_mode(PointwiseMode_t::GELU_APPROX_TANH_FWD));
}

TensorPtr attention(Bound& b, int64_t rows) {
  const std::vector<int64_t> dims{1, kHeads, rows, kHeadSize};
  const auto options = SDPA_attributes().set_generate_stats(false).set_causal_mask(true);
  return b.graph.sdpa(b.input(dims), b.input(dims), b.input(dims), options)[0];
}

TensorPtr rms_norm(Bound& b, int64_t rows) {
  const auto options =
      Rmsnorm_attributes().set_forward_phase(NormFwdPhase_t::INFERENCE).set_epsilon(b.graph.tensor(1e-5F));
  return b.graph.rmsnorm(b.input({rows, kWidth}), b.input({1, kWidth}), options)[0];
}

void measure(const char* name, TensorPtr (*declare)(Bound&, int64_t), Handle handle, void* const* buffers) {
  void* workspace = buffers[0];
  std::unique_ptr<Bound> bound;
  const auto run = [&] { check(bound->graph.execute(handle, bound->pack, workspace)); };
  const auto run_new = [&](int64_t rows) {
    bound = std::make_unique<Bound>();
    bound->buffers = buffers + 1;
    bound->graph.set_io_data_type(DataType_t::BFLOAT16).set_intermediate_data_type(DataType_t::FLOAT);
    bound->graph.set_compute_data_type(DataType_t::FLOAT);
    bound->bind(declare(*bound, rows))->set_output(true);
    check(bound->graph.build(handle, {HeurMode_t::A}));
    run();
  };
  const double new_shape = median_microseconds(kShapes, [&](int round) { run_new(kMostRows - 7 * round); });
  run_new(128);
  std::printf("%-22s new shape %6.1f us, execute %5.2f us\n", name, new_shape, call_microseconds(run));
}

}  // namespace

int main() {
  CUcontext context = nullptr;
  CUstream stream = nullptr;
  CUmodule module = nullptr;
  CUfunction empty = nullptr;
  check(cuInit(0));
  check(cuDevicePrimaryCtxRetain(&context, 0));
  check(cuCtxSetCurrent(context));
  check(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  check(cuModuleLoadData(&module, kEmptyKernel));
  check(cuModuleGetFunction(&empty, module, "empty"));
  const auto launch = [&] { check(cuLaunchKernel(empty, 1, 1, 1, 32, 1, 1, 0, stream, nullptr, nullptr)); };
  std::printf("a bare launch %.2f us\n", call_microseconds(launch));

  constexpr size_t kBufferBytes = 64 << 20;
  std::array<void*, 5> buffers{};
  for (void*& buffer : buffers) {
    check(cuMemAlloc(reinterpret_cast<CUdeviceptr*>(&buffer), kBufferBytes));
    check(cuMemsetD8(reinterpret_cast<CUdeviceptr>(buffer), 0, kBufferBytes));
  }
  const Handle handle(0, stream);
  measure("matmul + bias + GELU", matmul_bias_gelu, handle, buffers.data());
  measure("attention", attention, handle, buffers.data());
  measure("RMS norm", rms_norm, handle, buffers.data());
}
