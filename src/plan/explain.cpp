#include "plan/explain.h"

#include <algorithm>
#include <map>
#include <sstream>

#include "graph/ports.h"

namespace treadle {
namespace {

std::string describe_work(const Step& step) {
  std::vector<std::string> parts;
  parts.reserve(step.anchors.size());
  for (const auto& anchor : step.anchors) parts.push_back(anchor->describe());
  if (parts.empty()) parts.push_back(format("map over {}", step.body.dims));
  const auto axes_text = [](AxisSet axes) {
    Dims listed;
    for (int axis = 0; axes >> axis != 0; ++axis) {
      if (contains(axes, axis)) listed.push_back(axis);
    }
    return bracketed(listed);
  };
  if (step.row_axes != 0) parts.push_back(format("rows along {}", axes_text(step.row_axes)));
  if (step.block) parts.push_back(format("blocks of {} along axis {}", step.block.size, step.block.axis));
  for (const Reduction& reduction : step.reductions)
    parts.push_back(format("reduction over {}", axes_text(reduction.axes)));
  return join(parts, ", ");
}

/// The lines of ptxas's report about registers, spills and performance.
std::string digest(const std::string& report) {
  std::istringstream lines(report);
  std::string kept;
  for (std::string line; std::getline(lines, line);) {
    const auto mentions = [&](const char* word) { return line.find(word) != std::string::npos; };
    if (mentions("registers") || mentions("spill") || mentions("(C75")) kept += format("    {}\n", line);
  }
  return kept;
}

/// Graphviz refuses strings of 16 KB.
std::string shortened(std::string_view name) { return format("{:.200}", name); }

std::string dot_string(std::string_view text) {
  std::string escaped = "\"";
  for (const char letter : text) {
    if (letter == '"' || letter == '\\') escaped += '\\';
    // Graphviz reads HTML entities even in plain strings.
    escaped += letter == '\n'  ? "\\n"
               : letter == '&' ? "&amp;"
                               : std::string(1, letter >= 0 && letter < ' ' ? ' ' : letter);
  }
  return escaped + '"';
}

std::string node_statement(const Graph& graph, int index) {
  const Node& node = graph.nodes[index];
  std::string kind(node.op->name);
  if (const auto mode = find_named(node.op->attributes, "mode")) {
    if (const auto* value = std::get_if<int64_t>(&node.attributes[*mode]))
      kind += format(" {}", node.op->attributes[*mode].enum_values[*value]);
  }
  return format("  n{} [shape=box, style=rounded, label={}];\n", index,
                dot_string(format("{}\n{}", shortened(node.name), kind)));
}

}  // namespace

std::string explain(const Plan& plan) {
  const Schedule& schedule = plan.schedule();
  const Graph& graph = schedule.source->graph;
  std::string text = format("plan {} for graph '{}' on {}, with {} bytes of workspace\n", plan.name(), graph.name,
                            schedule.target.name, plan.workspace_bytes());
  // The CPU has one engine for each kind of step, and so no cost model.
  const auto estimate = [&](const Choice& choice) {
    return schedule.target.is_gpu() && !plan.is_vendors()
               ? format("; estimated {:.1f} us", choice.candidate.microseconds)
               : "";
  };
  for (size_t index = 0; index < schedule.steps.size(); ++index) {
    const ScheduledStep& step = schedule.steps[index];
    const Choice* chosen = plan.choices()[index];
    text += format("step {}: {} runs on {}\n  {}{}\n", index + 1, describe_nodes(graph, step.nodes), chosen->name,
                   plan.is_vendors() ? "the whole graph" : describe_work(step.step), estimate(*chosen));
    for (const Choice& choice : step.choices) {
      if (&choice != chosen) text += format("  could run on {}{}\n", choice.name, estimate(choice));
    }
    for (const std::string& refusal : step.refusals) text += format("  {}\n", refusal);
  }
  for (const std::string& story : schedule.abandoned) text += format("not fused: {}\n", story);
  if (const Executable* executable = plan.executable()) {
    for (const Command& command : executable->commands()) {
      if (const auto* call = std::get_if<KernelLaunch>(&command.work)) {
        text += format("kernel {}: {} blocks of {} threads, {} bytes of shared memory\n{}", call->kernel->name(),
                       call->launch.blocks, call->launch.threads, call->launch.shared_bytes,
                       digest(call->kernel->report()));
      } else if (const auto* library = std::get_if<LibraryCall>(&command.work)) {
        text += format("library call: {}\n", library->description);
      }
    }
  }
  return text;
}

std::string to_dot(const Graph& graph, const Plan* plan) {
  std::string text = format("digraph {} {{\n  node [fontname=Helvetica];\n  edge [fontname=Helvetica, fontsize=10];\n",
                            dot_string(shortened(graph.name)));
  // A node that several steps have a share in is drawn in the last of them.
  std::vector<int> step_of(graph.nodes.size(), -1);
  for (int step = 0; plan != nullptr && step < std::ssize(plan->choices()); ++step) {
    for (const int node : plan->schedule().steps[step].nodes) step_of[node] = step;
  }
  std::map<int, std::string> boxes;
  for (int node = 0; node < std::ssize(graph.nodes); ++node) boxes[step_of[node]] += node_statement(graph, node);
  for (const auto& [step, statements] : boxes) {
    text += step < 0 || plan == nullptr
                ? statements
                : format("  subgraph cluster_{} {{\n  style=filled; color=\"#e4eefa\"; label={};\n{}  }}\n", step,
                         dot_string(format("step {}: {}", step + 1, plan->choices()[step]->name)), statements);
  }

  const auto shape_of = [&](TensorId id) {
    return format("{} {}", name_of(graph.tensors[id].dtype), graph.tensors[id].dims);
  };
  std::vector<std::string> origins(graph.tensors.size());
  const auto declare = [&](TensorId id) {
    text += format("  t{} [shape=plaintext, label={}];\n", id,
                   dot_string(format("{}\n{}", shortened(graph.tensors[id].name), shape_of(id))));
    return format("t{}", id);
  };
  for (int node = 0; node < std::ssize(graph.nodes); ++node) {
    for_each_input(graph.nodes[node], [&](std::string_view port, TensorId id) {
      if (origins[id].empty()) origins[id] = declare(id);
      const std::string label = graph.tensors[id].is_virtual ? format("{}: {}", port, shape_of(id)) : std::string(port);
      text += format("  {} -> n{} [label={}];\n", origins[id], node, dot_string(label));
    });
    for_each_output(graph.nodes[node], [&](std::string_view port, TensorId id) {
      origins[id] = format("n{}", node);
      if (graph.tensors[id].is_virtual) return;
      const std::string target = declare(id);
      text += format("  n{} -> {} [label={}];\n", node, target, dot_string(port));
    });
  }
  return text + "}\n";
}

}  // namespace treadle
