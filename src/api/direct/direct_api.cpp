// The C functions of the direct calls, which check their arguments.
#include <algorithm>
#include <bit>

#include "api/convert.h"
#include "api/direct/direct.h"
#include "api/status.h"
#include "runtime/driver.h"

using namespace treadle;
using namespace treadle::direct;

namespace {

constexpr int64_t kMostElements = int64_t{1} << 48;

/// The bytes of a matrix.
struct Footprint {
  Footprint(const void* data, const Layout& layout, int element_bytes)
      : start(reinterpret_cast<intptr_t>(data)),
        rows(layout.columns > 0 ? layout.rows : 0),
        width(layout.columns * element_bytes),
        stride(layout.stride * element_bytes) {}

  int64_t row_start(int64_t row) const { return start + row * stride; }
  int64_t first_row_ending_after(int64_t address) const {
    return address < start + width ? 0 : (address - start - width) / stride + 1;
  }

  /// Blocks of one larger matrix may lie between each other's rows.
  bool overlaps(const Footprint& other) const {
    if (rows == 0 || other.rows == 0) return false;
    for (int64_t row = first_row_ending_after(other.start); row < rows; ++row) {
      const int64_t next = other.first_row_ending_after(row_start(row));
      if (next >= other.rows) break;
      if (other.row_start(next) < row_start(row) + width) return true;
      if (stride == other.stride) break;  // The other rows fall into the same gaps.
    }
    return false;
  }

  int64_t start, rows, width, stride;
};

int factor_bytes(Routine routine) { return routine == Routine::kHgemm ? 2 : 4; }

/// Its messages use the names of the C function's parameters.
class Checker {
 public:
  struct Number {
    std::string_view name;
    int64_t value;
  };

  explicit Checker(Routine routine) : routine_(routine) {}

  Layout matrix(std::string_view name, const void* data, int element_bytes, Number rows, Number columns,
                Number stride) const {
    for (const Number& size : {rows, columns}) {
      if (size.value < 0 || size.value > kMostElements)
        refuse("{} is {}, but must be from 0 to 2^48", size.name, size.value);
    }
    if (stride.value < columns.value) {
      refuse("{} is {}, but the rows of {} have {} = {} elements; matrices are row-major", stride.name, stride.value,
             name, columns.name, columns.value);
    }
    if (stride.value > kMostElements / std::max<int64_t>(rows.value, 1)) {
      refuse("{} has {} rows that are {} elements apart, but may span at most 2^48", name, rows.value, stride.value);
    }
    const auto address = reinterpret_cast<uintptr_t>(data);
    if (data == nullptr && rows.value > 0 && columns.value > 0) refuse("{} is null", name);
    if (address % element_bytes != 0) refuse("{} is at {}, which is no multiple of {}", name, data, element_bytes);
    return {rows.value, columns.value, stride.value, 1 << std::countr_zero(address | 16)};
  }

  Layout row(std::string_view name, const float* data, Number length) const {
    return matrix(name, data, sizeof(float), {"1", 1}, length, length);
  }

  Layout column(std::string_view name, const float* data, Number length) const {
    return matrix(name, data, sizeof(float), length, {"1", 1}, {"1", 1});
  }

  void run(treadle_context context, Problem problem, float alpha, float beta, const void* a, const void* b, float* c,
           const char* algorithm) const {
    const Footprint result(c, problem.c, sizeof(float));
    const int bytes = factor_bytes(routine_);
    if (result.overlaps({a, problem.a, bytes}) || result.overlaps({b, problem.b, bytes}))
      refuse("the result cannot overwrite an input");
    // As in BLAS, what is multiplied by zero is not read.
    if (alpha == 0) (routine_ == Routine::kGemv ? problem.b.columns : problem.b.rows) = problem.a.columns = 0;
    problem.has_alpha = alpha != 1 && problem.a.columns > 0;
    problem.has_beta = beta != 0;
    direct::run({resolve_device(context.device), context.stream}, problem, algorithm != nullptr ? algorithm : kFastest,
                {a, b, &alpha, &beta, c, c});
  }

 private:
  template <class... Args>
  [[noreturn]] void refuse(fmt::format_string<Args...> pattern, Args&&... arguments) const {
    fail(Status::INVALID_VALUE, "{}: {}", name_of(routine_),
         treadle::format(pattern, std::forward<Args>(arguments)...));
  }

  Routine routine_;
};

treadle_status gemm(Routine routine, treadle_context context, int64_t m, int64_t n, int64_t k, float alpha,
                    const void* a, int64_t lda, const void* b, int64_t ldb, float beta, float* c, int64_t ldc,
                    const char* algorithm) {
  return guarded([&] {
    const Checker check(routine);
    const int bytes = factor_bytes(routine);
    const Problem problem{routine, check.matrix("a", a, bytes, {"m", m}, {"k", k}, {"lda", lda}),
                          check.matrix("b", b, bytes, {"k", k}, {"n", n}, {"ldb", ldb}),
                          check.matrix("c", c, sizeof(float), {"m", m}, {"n", n}, {"ldc", ldc})};
    check.run(context, problem, alpha, beta, a, b, c, algorithm);
  });
}

treadle_device_info info_of(int device) {
  const Target target = target_of(device);
  size_t memory_bytes = 0;
  TREADLE_CUDA(cuDeviceTotalMem, &memory_bytes, device);
  treadle_device_info info{.device = device,
                           .architecture = target.arch,
                           .sm_count = target.sm_count,
                           .shared_bytes_per_block = target.shared_bytes_per_block,
                           .l2_bytes = target.l2_bytes,
                           .memory_bytes = static_cast<int64_t>(memory_bytes)};
  target.name.copy(info.name, sizeof info.name - 1);
  return info;
}

}  // namespace

treadle_status treadle_query_devices(const treadle_device_info** devices, size_t* count) {
  return guarded([&] {
    thread_local std::vector<treadle_device_info> found;
    found.clear();
    for (int device = 0; device < gpu_count(); ++device) found.push_back(info_of(device));
    TREADLE_NON_NULL(devices) = found.data();
    TREADLE_NON_NULL(count) = found.size();
  });
}

treadle_status treadle_sgemm(treadle_context context, int64_t m, int64_t n, int64_t k, float alpha, const float* a,
                             int64_t lda, const float* b, int64_t ldb, float beta, float* c, int64_t ldc,
                             const char* algorithm) {
  return gemm(Routine::kSgemm, context, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc, algorithm);
}

treadle_status treadle_tf32_gemm(treadle_context context, int64_t m, int64_t n, int64_t k, float alpha, const float* a,
                                 int64_t lda, const float* b, int64_t ldb, float beta, float* c, int64_t ldc,
                                 const char* algorithm) {
  return gemm(Routine::kTf32Gemm, context, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc, algorithm);
}

treadle_status treadle_hgemm(treadle_context context, int64_t m, int64_t n, int64_t k, float alpha, const void* a,
                             int64_t lda, const void* b, int64_t ldb, float beta, float* c, int64_t ldc,
                             const char* algorithm) {
  return gemm(Routine::kHgemm, context, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc, algorithm);
}

treadle_status treadle_gemv(treadle_context context, int64_t m, int64_t n, float alpha, const float* a, int64_t lda,
                            const float* x, float beta, float* y, const char* algorithm) {
  return guarded([&] {
    const Checker check(Routine::kGemv);
    const Problem problem{Routine::kGemv, check.matrix("a", a, sizeof(float), {"m", m}, {"n", n}, {"lda", lda}),
                          check.row("x", x, {"n", n}), check.column("y", y, {"m", m})};
    check.run(context, problem, alpha, beta, a, x, y, algorithm);
  });
}

treadle_status treadle_reduce_sum(treadle_context context, int64_t n, const float* x, float* sum,
                                  const char* algorithm) {
  return guarded([&] {
    const Checker check(Routine::kReduceSum);
    const Problem problem{Routine::kReduceSum, check.row("x", x, {"n", n}), {}, check.row("sum", sum, {"1", 1})};
    check.run(context, problem, 1, 0, x, nullptr, sum, algorithm);
  });
}

treadle_status treadle_algorithms(int32_t device, const char* call, const char* const** names, size_t* count) {
  return guarded([&] {
    const auto* found = std::ranges::find(kRoutineNames, &TREADLE_NON_NULL(call));
    if (found == std::end(kRoutineNames)) {
      fail(Status::INVALID_VALUE, "there is no call '{}'; there are {}", call,
           join(std::vector<std::string>(std::begin(kRoutineNames), std::end(kRoutineNames)), ", "));
    }
    thread_local std::vector<const char*> texts;
    texts.clear();
    const auto routine = static_cast<Routine>(found - kRoutineNames);
    for (const std::string_view name : algorithms_of(routine, placement_from({.device = device}).target))
      texts.push_back(name.data());  // NOLINT(bugprone-suspicious-stringview-data-usage): each is a literal.
    TREADLE_NON_NULL(names) = texts.data();
    TREADLE_NON_NULL(count) = texts.size();
  });
}
