// y = x * w + bias through treadle's own header, on the GPU if there is one. It needs neither CUDA's headers nor cuDNN.
//
//   c++ -std=c++17 matmul_bias.cpp -DTREADLE_LINKED -I<prefix>/include -L<prefix>/lib -ltreadle
#include <cstdio>
#include <cstdlib>
#include <treadle/treadle.hpp>

using treadle::DataType_t;
using treadle::graph::Tensor_attributes;

namespace {

constexpr int64_t kM = 33;
constexpr int64_t kN = 24;
constexpr int64_t kK = 40;

void require(bool is_good, const char* message) {
  if (is_good) return;
  std::fprintf(stderr, "%s\n", message);
  std::exit(EXIT_FAILURE);
}

void check(const treadle::error_t& error) { require(error.is_good(), error.get_message().c_str()); }

/// Small integers, so that the result is exact.
std::vector<float> sawtooth(int64_t count, int period) {
  std::vector<float> values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = static_cast<float>(i % period - 2);
  return values;
}

void* upload(treadle::Handle handle, const std::vector<float>& values) {
  void* address = nullptr;
  require(treadle_allocate(handle, values.size() * sizeof(float), &address) == 0, "cannot allocate");
  require(treadle_copy(handle, address, values.data(), values.size() * sizeof(float)) == 0, "cannot copy");
  return address;
}

}  // namespace

int main() {
  treadle::graph::Graph graph;
  graph.set_io_data_type(DataType_t::FLOAT)
      .set_intermediate_data_type(DataType_t::FLOAT)
      .set_compute_data_type(DataType_t::FLOAT);
  const auto matrix = [&](const char* name, int64_t rows, int64_t columns) {
    return graph.tensor(
        Tensor_attributes().set_name(name).set_dim({1, rows, columns}).set_stride({rows * columns, columns, 1}));
  };
  const auto x = matrix("x", kM, kK);
  const auto w = matrix("w", kK, kN);
  const auto bias = matrix("bias", 1, kN);
  const auto product = graph.matmul(x, w, treadle::graph::Matmul_attributes().set_name("project"));
  const auto y = graph.pointwise(
      product, bias, treadle::graph::Pointwise_attributes().set_name("shift").set_mode(treadle::PointwiseMode_t::ADD));
  y->set_output(true);

  const treadle::Handle handle;
  check(graph.build(handle, {treadle::HeurMode_t::A}));
  std::puts(graph.explain().c_str());

  const std::vector<float> xs = sawtooth(kM * kK, 7);
  const std::vector<float> ws = sawtooth(kK * kN, 5);
  const std::vector<float> biases = sawtooth(kN, 3);
  std::vector<float> ys(kM * kN);
  const std::unordered_map<treadle::graph::TensorPtr, void*> pack{
      {x, upload(handle, xs)}, {w, upload(handle, ws)}, {bias, upload(handle, biases)}, {y, upload(handle, ys)}};
  void* workspace = upload(handle, std::vector<float>(graph.get_workspace_size() / sizeof(float) + 1));
  check(graph.execute(handle, pack, workspace));
  require(treadle_copy(handle, ys.data(), pack.at(y), ys.size() * sizeof(float)) == 0, "cannot copy");
  for (const auto& [tensor, address] : pack) treadle_free(handle, address);
  treadle_free(handle, workspace);

  for (int64_t i = 0; i < kM * kN; ++i) {
    float expected = biases[i % kN];
    for (int64_t k = 0; k < kK; ++k) expected += xs[i / kN * kK + k] * ws[k * kN + i % kN];
    require(ys[i] == expected, "the result is wrong");
  }
  std::puts("the result is right");
}
