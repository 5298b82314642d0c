// Calls that need no graph from their caller. Each describes one, and keeps it built for the next call like it.
#pragma once

#include <array>
#include <string_view>
#include <vector>

#include "graph/graph.h"
#include "runtime/device.h"

namespace treadle::direct {

enum class Routine : uint8_t { kSgemm, kTf32Gemm, kHgemm, kGemv, kReduceSum };

inline constexpr std::string_view kRoutineNames[] = {"sgemm", "tf32_gemm", "hgemm", "gemv", "reduce_sum"};

constexpr std::string_view name_of(Routine routine) { return kRoutineNames[static_cast<int>(routine)]; }

/// All that decides a matrix's part of the graph.
struct Layout {
  int64_t rows = 0, columns = 0, stride = 0;
  int alignment = 0;

  auto operator<=>(const Layout&) const = default;
};

/// c = alpha * f(a, b) + beta * c. For the products f multiplies; for kGemv, `b` is one row and `c` one column; for
/// kReduceSum, `a` is one row and there is no `b`.
struct Problem {
  Routine routine;
  Layout a, b, c;
  bool has_alpha = false, has_beta = false;

  auto operator<=>(const Problem&) const = default;
};

/// The uids of a problem's tensors.
enum Uid : uint8_t { kA, kB, kAlpha, kBeta, kOldC, kC, kUids };

Graph graph_of(const Problem& problem);

/// The plan that is ranked first among all engines, and among treadle's own.
inline constexpr std::string_view kFastest = "fastest", kProduction = "production";

/// The rungs of the routine's ladder that run there, and then those two.
std::vector<std::string_view> algorithms_of(Routine routine, const Target& target);

/// Has an entry for each Uid. Those of alpha and beta are on the host.
using Buffers = std::array<const void*, kUids>;

/// Safe from several threads. The context's device is resolved.
void run(Context context, const Problem& problem, std::string_view algorithm, const Buffers& buffers);

}  // namespace treadle::direct
