// Causal attention, written as for the original. It needs a GPU, and cuDNN for the handle.
//
//   c++ -std=c++17 causal_attention.cpp -I<prefix>/include -I<prefix>/include/compat -I<cuda>/include -lcudnn -lcudart
#include <cudnn_frontend.h>

namespace fe = cudnn_frontend;

namespace {

constexpr int64_t kHeads = 4;
constexpr int64_t kLength = 300;
constexpr int64_t kSize = 64;
constexpr int64_t kElements = kHeads * kLength * kSize;
constexpr float kScale = 0.125F;
enum Uid : int64_t { kQ, kK, kV, kO };

/// `memory` holds Q, K, V and O, one after the other.
fe::error_t attend(cudnnHandle_t handle, half* memory) {
  fe::graph::Graph graph;
  graph.set_io_data_type(fe::DataType_t::HALF)
      .set_intermediate_data_type(fe::DataType_t::FLOAT)
      .set_compute_data_type(fe::DataType_t::FLOAT);
  auto layout = fe::graph::Tensor_attributes()
                    .set_dim({1, kHeads, kLength, kSize})
                    .set_stride({kElements, kLength * kSize, kSize, 1});
  const auto q = graph.tensor(layout.set_uid(kQ));
  const auto k = graph.tensor(layout.set_uid(kK));
  const auto v = graph.tensor(layout.set_uid(kV));
  const auto [o, stats] = graph.sdpa(
      q, k, v, fe::graph::SDPA_attributes().set_generate_stats(false).set_causal_mask(true).set_attn_scale(kScale));
  o->set_output(true).set_dim(q->get_dim()).set_stride(q->get_stride()).set_uid(kO);
  CHECK_CUDNN_FRONTEND_ERROR(graph.build(handle, {fe::HeurMode_t::A}));

  std::unordered_map<int64_t, void*> pack;
  for (const int64_t uid : {kQ, kK, kV, kO}) pack[uid] = memory + uid * kElements;
  void* workspace = nullptr;
  cudaMalloc(&workspace, graph.get_workspace_size());
  const fe::error_t status = graph.execute(handle, pack, workspace);
  cudaDeviceSynchronize();
  cudaFree(workspace);
  return status;
}

bool row_is_right(const half* memory, int64_t row) {
  const auto at = [&](Uid uid, int64_t token, int64_t channel) -> double {
    return __half2float(memory[uid * kElements + token * kSize + channel]);
  };
  double total = 0;
  double sums[kSize] = {};
  for (int64_t key = row - row % kLength; key <= row; ++key) {
    double score = 0;
    for (int64_t channel = 0; channel < kSize; ++channel) score += at(kQ, row, channel) * at(kK, key, channel);
    const double weight = std::exp(score * kScale);
    total += weight;
    for (int64_t channel = 0; channel < kSize; ++channel) sums[channel] += weight * at(kV, key, channel);
  }
  for (int64_t channel = 0; channel < kSize; ++channel) {
    if (!(std::abs(at(kO, row, channel) - sums[channel] / total) < 2e-3)) return false;
  }
  return true;
}

}  // namespace

int main() {
  cudnnHandle_t handle = nullptr;
  half* memory = nullptr;
  if (cudnnCreate(&handle) != CUDNN_STATUS_SUCCESS ||
      cudaMallocManaged(reinterpret_cast<void**>(&memory), 4 * kElements * sizeof(half)) != cudaSuccess) {
    std::cerr << "this example needs a GPU\n";
    return 1;
  }
  for (int64_t i = 0; i < 3 * kElements; ++i) memory[i] = __float2half(static_cast<float>(i * i % 251) / 125 - 1);

  const fe::error_t status = attend(handle, memory);
  bool is_right = status.is_good();
  for (int64_t row = 0; is_right && row < kHeads * kLength; ++row) is_right = row_is_right(memory, row);
  std::cout << status << "; the result is " << (is_right ? "right\n" : "wrong\n");
  cudaFree(memory);
  cudnnDestroy(handle);
  return is_right ? 0 : 1;
}
