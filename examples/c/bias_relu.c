/* y = relu(x + bias) through the C interface, on the GPU if there is one.
 *
 *   cc bias_relu.c -I<prefix>/include -L<prefix>/lib -ltreadle */
#include <stdio.h>
#include <stdlib.h>
#include <treadle/treadle.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

enum { kRows = 6, kColumns = 40 };
enum { kX, kBias, kY, kSum };

static void check(treadle_status status) {
  const char* message = NULL;
  if (status == TREADLE_STATUS_OK) return;
  treadle_last_error(&message);
  fprintf(stderr, "treadle: %s\n", message);
  exit(EXIT_FAILURE);
}

static treadle_graph* describe(void) {
  const int64_t matrix[] = {kRows, kColumns};
  const int64_t row[] = {1, kColumns};
  const int64_t strides[] = {kColumns, 1};
  const treadle_tensor tensors[] = {
      [kX] = {.name = "x", .dims = {matrix, 2}, .strides = {strides, 2}},
      [kBias] = {.name = "bias", .dims = {row, 2}, .strides = {strides, 2}},
      [kY] = {.name = "y"}, /* Its dims and strides are inferred. */
      [kSum] = {.name = "sum", .flags = TREADLE_TENSOR_VIRTUAL},
  };

  /* docs/ops.md lists each op's ports and attributes. */
  const treadle_port add_inputs[] = {{"IN_0", kX}, {"IN_1", kBias}};
  const treadle_port add_output = {"OUT_0", kSum};
  const treadle_attribute add = {.name = "mode", .integer = TREADLE_POINTWISE_MODE_ADD};
  const treadle_port relu_input = {"IN_0", kSum};
  const treadle_port relu_output = {"OUT_0", kY};
  const treadle_attribute relu = {.name = "mode", .integer = TREADLE_POINTWISE_MODE_RELU_FWD};
  const treadle_node nodes[] = {
      {"pointwise", "add", TREADLE_DATA_TYPE_FLOAT, add_inputs, 2, &add_output, 1, &add, 1},
      {"pointwise", "relu", TREADLE_DATA_TYPE_FLOAT, &relu_input, 1, &relu_output, 1, &relu, 1},
  };

  const treadle_description description = {.io_data_type = TREADLE_DATA_TYPE_FLOAT,
                                           .intermediate_data_type = TREADLE_DATA_TYPE_FLOAT,
                                           .tensors = tensors,
                                           .tensor_count = COUNT(tensors),
                                           .nodes = nodes,
                                           .node_count = COUNT(nodes)};
  treadle_graph* graph = NULL;
  check(treadle_graph_create(&description, &graph));
  return graph;
}

int main(void) {
  const treadle_context context = {TREADLE_DEVICE_CURRENT, NULL};
  const treadle_target target = {.device = context.device};
  const treadle_heur_mode mode = TREADLE_HEUR_MODE_A;
  treadle_graph* graph = describe();
  check(treadle_graph_plan(graph, &target, &mode, 1));
  check(treadle_graph_build(graph, TREADLE_SELECTED_PLAN));

  float host[3][kRows * kColumns] = {{0}};
  for (int i = 0; i < kRows * kColumns; ++i) host[kX][i] = (float)(i % 11 - 5);
  for (int i = 0; i < kColumns; ++i) host[kBias][i] = (float)(i % 3);

  /* The slots say which buffers a call needs, and in what order. */
  const treadle_slot* slots = NULL;
  void* buffers[3];
  treadle_call call = {.context = context, .plan = TREADLE_SELECTED_PLAN, .buffers = buffers};
  check(treadle_graph_slots(graph, &slots, &call.buffer_count));
  for (size_t i = 0; i < call.buffer_count; ++i) {
    check(treadle_allocate(context, (size_t)slots[i].bytes, &buffers[i]));
    check(treadle_copy(context, buffers[i], host[slots[i].tensor], (size_t)slots[i].bytes));
  }
  int64_t workspace_bytes = 0;
  check(treadle_graph_workspace(graph, &call, &workspace_bytes));
  check(treadle_allocate(context, (size_t)workspace_bytes, &call.workspace));

  check(treadle_graph_execute(graph, &call));

  for (size_t i = 0; i < call.buffer_count; ++i) {
    check(treadle_copy(context, host[slots[i].tensor], buffers[i], (size_t)slots[i].bytes));
    check(treadle_free(context, buffers[i]));
  }
  check(treadle_free(context, call.workspace));
  check(treadle_graph_destroy(graph));

  int wrong = 0;
  for (int i = 0; i < kRows * kColumns; ++i) {
    const float sum = host[kX][i] + host[kBias][i % kColumns];
    wrong += host[kY][i] != (sum > 0 ? sum : 0);
  }
  printf("%d of %d elements are wrong\n", wrong, kRows * kColumns);
  return wrong == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
