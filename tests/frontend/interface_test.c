/* The C interface refuses bad calls with a status and a message. */
#include <stdio.h>
#include <string.h>
#include <treadle/treadle.h>

static int failures = 0;

static void expect(int line, treadle_status status, treadle_status expected, const char* words) {
  const char* message = "";
  if (status != TREADLE_STATUS_OK) treadle_last_error(&message);
  if (status == expected && strstr(message, words) != NULL) return;
  printf("line %d: status %d, \"%s\"; expected %d with \"%s\"\n", line, status, message, expected, words);
  ++failures;
}

#define EXPECT(call, status, words) expect(__LINE__, call, TREADLE_STATUS_##status, words)

int main(void) {
  const int64_t four = 4;
  const int64_t one = 1;
  const treadle_tensor tensors[] = {{.name = "x", .dims = {&four, 1}, .strides = {&one, 1}}, {.name = "y"}};
  treadle_port input = {"IN_0", 0};
  const treadle_port output = {"OUT_0", 1};
  treadle_attribute mode = {.name = "mode", .integer = TREADLE_POINTWISE_MODE_NEG};
  treadle_node node = {"pointwise", "negate", TREADLE_DATA_TYPE_FLOAT, &input, 1, &output, 1, &mode, 1};
  const treadle_description description = {
      .io_data_type = TREADLE_DATA_TYPE_FLOAT, .tensors = tensors, .tensor_count = 2, .nodes = &node, .node_count = 1};
  treadle_graph* graph = NULL;

  EXPECT(treadle_graph_create(NULL, &graph), INVALID_VALUE, "description");
  node.op = "pointless";
  EXPECT(treadle_graph_create(&description, &graph), INVALID_VALUE, "pointless");
  node.op = "pointwise";
  input.name = "IN_9";
  EXPECT(treadle_graph_create(&description, &graph), INVALID_VALUE, "IN_9");
  input = (treadle_port){"IN_0", 17};
  EXPECT(treadle_graph_create(&description, &graph), INVALID_VALUE, "17");
  input.tensor = 0;
  mode.integer = 1234;
  EXPECT(treadle_graph_create(&description, &graph), INVALID_VALUE, "1234");
  mode.integer = TREADLE_POINTWISE_MODE_NEG;
  EXPECT(treadle_graph_create(&description, &graph), OK, "");

  const treadle_target cpu = {.device = TREADLE_DEVICE_CPU};
  const treadle_heur_mode heuristic = TREADLE_HEUR_MODE_A;
  EXPECT(treadle_graph_plan(graph, &cpu, &heuristic, 1), OK, "");
  EXPECT(treadle_graph_build(graph, TREADLE_SELECTED_PLAN), OK, "");

  _Alignas(16) float x[4] = {1, 2, 3, 4};
  _Alignas(16) float y[4] = {0};
  void* buffers[] = {x, NULL};
  int64_t sizes[] = {sizeof(x), sizeof(y) - 1, 0};
  treadle_call call = {{TREADLE_DEVICE_CPU, NULL}, TREADLE_SELECTED_PLAN, buffers, 2, NULL, NULL, NULL, 0};
  EXPECT(treadle_graph_execute(graph, &call), INVALID_VARIANT_PACK, "'y'");
  buffers[1] = y;
  call.buffer_bytes = sizes;
  EXPECT(treadle_graph_execute(graph, &call), INVALID_VARIANT_PACK, "'y'");
  failures += y[0] != 0;
  sizes[1] = sizeof(y);
  EXPECT(treadle_graph_execute(graph, &call), OK, "");
  failures += y[3] != -4;
  EXPECT(treadle_graph_destroy(graph), OK, "");
  return failures;
}
