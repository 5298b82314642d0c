// A graph cut into steps, with every way of running each.
#pragma once

#include "engines/vendor/vendor.h"
#include "graph/program.h"
#include "graph/slots.h"
#include "plan/filters.h"

namespace treadle {

/// A validated graph with the buffers that it needs.
struct CheckedGraph {
  explicit CheckedGraph(Graph described);

  Graph graph;
  std::vector<Slot> slots;
};

struct Choice {
  const Engine* engine;
  std::string name;  ///< The engine's and the candidate's.
  Candidate candidate;
};

struct ScheduledStep {
  Step step;
  std::vector<int> nodes;
  std::vector<Choice> choices;  ///< Fastest first; never empty.
  std::vector<std::string> refusals;
};

/// Immutable. Candidates refer to their steps, so it is never moved.
struct Schedule {
  std::shared_ptr<const CheckedGraph> source;
  Target target;
  std::vector<Buffer> buffers;
  std::vector<ScheduledStep> steps;
  /// Why larger steps than these were given up.
  std::vector<std::string> abandoned;
  Notes behavior_notes = 0;
  /// If another library runs it. It then has one step, which is empty but for its nodes and its one choice.
  std::optional<EngineSetting> vendor_setting;
};

/// Starts with the largest steps, and cuts up those that no engine takes. Throws if one cannot be cut further.
std::shared_ptr<const Schedule> make_schedule(std::shared_ptr<const CheckedGraph> source, const Target& target,
                                              const Filters& filters);

/// "matmul 'proj', pointwise 'bias'".
std::string describe_nodes(const Graph& graph, const std::vector<int>& nodes);

}  // namespace treadle
