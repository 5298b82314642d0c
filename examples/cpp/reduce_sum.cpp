// Lists the GPUs, and adds up a vector with every rung of the reduction ladder.
//
//   c++ -std=c++17 reduce_sum.cpp -I<prefix>/include -DTREADLE_LINKED -L<prefix>/lib -ltreadle
#include <iostream>
#include <numeric>
#include <treadle/direct.hpp>

namespace {

treadle::error_t checked(treadle_status status) {
  const char* message = "";
  if (status != TREADLE_STATUS_OK) treadle_last_error(&message);
  return {static_cast<treadle::error_code_t>(status), message};
}

treadle::error_t run() {
  std::vector<treadle::DeviceInfo> devices;
  TREADLE_RETURN_IF_BAD(treadle::query_devices(devices));
  for (const auto& device : devices) std::cout << device.name << " has " << device.sm_count << " SMs\n";

  std::vector<float> values(100'003);
  for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(i % 5);  // Every order of adding is exact.
  const auto count = static_cast<int64_t>(values.size());
  const float expected = std::accumulate(values.begin(), values.end(), 0.0F);

  const treadle::Handle handle;  // The current GPU, or the CPU where there is none.
  void* memory = nullptr;
  TREADLE_RETURN_IF_BAD(checked(treadle_allocate(handle, (count + 1) * sizeof(float), &memory)));
  auto* x = static_cast<float*>(memory);
  TREADLE_RETURN_IF_BAD(checked(treadle_copy(handle, x, values.data(), count * sizeof(float))));

  std::vector<std::string> algorithms;
  TREADLE_RETURN_IF_BAD(treadle::algorithms(handle, "reduce_sum", algorithms));
  for (const std::string& algorithm : algorithms) {
    float sum = 0;
    TREADLE_RETURN_IF_BAD(checked(treadle_copy(handle, x + count, &sum, sizeof sum)));
    TREADLE_RETURN_IF_BAD(treadle::reduce_sum(handle, count, x, x + count, algorithm.c_str()));
    TREADLE_RETURN_IF_BAD(checked(treadle_copy(handle, &sum, x + count, sizeof sum)));
    std::cout << algorithm << ": " << sum << "\n";
    if (sum != expected) return {treadle::error_code_t::GRAPH_EXECUTION_FAILED, "the sum is wrong"};
  }
  return checked(treadle_free(handle, memory));
}

}  // namespace

int main() {
  const treadle::error_t error = run();
  if (error.is_bad()) std::cerr << error << "\n";
  return error.is_bad() ? 1 : 0;
}
