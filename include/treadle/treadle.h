/* treadle's C interface. It knows no operation: a node names its op, ports and attributes as text (see docs/ops.md).
 *
 * Describe a graph, treadle_graph_create, treadle_graph_plan, treadle_graph_build, then treadle_graph_execute as often
 * as you like. Any thread may build plans of one graph or execute it; the calls that change its plan list need it
 * to themselves. The library copies what it is given. Text and arrays that it returns live until the same thread's
 * next call that returns one, unless a function says otherwise. */
#ifndef TREADLE_TREADLE_H
#define TREADLE_TREADLE_H

/* NOLINTBEGIN(modernize-*): this header is C. */
#include <stddef.h>
#include <stdint.h>

#include "treadle/enums.h"

#ifdef __cplusplus
extern "C" {
#endif

#define TREADLE_API __attribute__((visibility("default")))

/* The level of the original's API, and of cuDNN's features, that treadle implements. */
#define TREADLE_API_LEVEL 12500
#define TREADLE_BACKEND_LEVEL 92400

/* Defines treadle_status with TREADLE_STATUS_OK, treadle_data_type with TREADLE_DATA_TYPE_FLOAT, and so on. */
#define TREADLE_C_ENUMERATOR(P, value) P##_##value,
#define TREADLE_C_ENUM(Enum, lower, P, list) \
  enum { list(TREADLE_C_ENUMERATOR, P) };    \
  typedef int32_t treadle_##lower;
TREADLE_ENUMS(TREADLE_C_ENUM)
#undef TREADLE_C_ENUM
#undef TREADLE_C_ENUMERATOR

/* ---- Devices ---- */

enum {
  TREADLE_DEVICE_CPU = -1,
  TREADLE_DEVICE_CURRENT = -2 /* This thread's current GPU, or the CPU where there is none. */
};

/* Where work runs. */
typedef struct treadle_context {
  int32_t device; /* A CUDA device ordinal or a TREADLE_DEVICE_ value. */
  void* stream;   /* A CUstream or cudaStream_t; null is the default stream. */
} treadle_context;

/* ---- Descriptions. A zeroed field means "not set". ---- */

enum {
  TREADLE_TENSOR_VIRTUAL = 1,
  TREADLE_TENSOR_BY_VALUE = 2, /* Its buffer is one element of host memory, read during the call. */
  TREADLE_TENSOR_EMBEDDED = 4, /* It carries its value in `real` or `integer` and has no buffer. */
  TREADLE_TENSOR_HAS_UID = 8,
  TREADLE_TENSOR_RAGGED = 16,    /* `ragged_offset` is set. */
  TREADLE_TENSOR_BOOL_ARRAY = 32 /* A BOOLEAN declared from a bool array: one byte an element in any graph. */
};

typedef struct treadle_integers {
  const int64_t* data;
  size_t count;
} treadle_integers;

typedef struct treadle_tensor {
  const char* name;
  treadle_integers dims;
  treadle_integers strides; /* In elements. */
  treadle_data_type data_type;
  uint32_t flags;
  int64_t uid;
  int64_t alignment; /* Bytes; 16 if not set. */
  treadle_tensor_reordering reordering;
  int32_t ragged_offset; /* Index of the tensor of offsets. */
  int64_t ragged_multiplier;
  int64_t vector_count; /* Elements along `vector_axis` that lie together, as in NCHW_VECT_C. */
  int64_t vector_axis;
  double real;
  int64_t integer;
} treadle_tensor;

/* A port that takes several tensors appears once for each, in order. */
typedef struct treadle_port {
  const char* name;
  int32_t tensor; /* Index into the graph's tensors. */
} treadle_port;

/* The op's definition decides which field is read: `real`, `integers`, or `integer` (also flags and enumerations). */
typedef struct treadle_attribute {
  const char* name;
  int64_t integer;
  double real;
  treadle_integers integers;
} treadle_attribute;

typedef struct treadle_node {
  const char* op;
  const char* name;
  treadle_data_type compute_data_type;
  const treadle_port* inputs;
  size_t input_count;
  const treadle_port* outputs;
  size_t output_count;
  const treadle_attribute* attributes;
  size_t attribute_count;
} treadle_node;

typedef struct treadle_description {
  const char* name;
  treadle_data_type io_data_type;
  treadle_data_type intermediate_data_type;
  treadle_data_type compute_data_type;
  const treadle_tensor* tensors;
  size_t tensor_count;
  const treadle_node* nodes; /* In any order. */
  size_t node_count;
} treadle_description;

/* ---- Planning and running ---- */

typedef struct treadle_graph treadle_graph;

typedef struct treadle_bytes {
  const void* data;
  size_t size;
} treadle_bytes;

/* What to plan for. */
typedef struct treadle_target {
  int32_t device;
  const char* properties; /* If set, the text of treadle_device_properties: no device is needed. */
  int32_t sm_count;       /* If set, use at most this many SMs. */
  int32_t sm_version;     /* If set, plan for this architecture (90 for Hopper). */
} treadle_target;

typedef enum treadle_filter_kind {
  TREADLE_SELECT_NUMERICAL_NOTE,
  TREADLE_DESELECT_NUMERICAL_NOTE,
  TREADLE_SELECT_BEHAVIOR_NOTE,
  TREADLE_DESELECT_BEHAVIOR_NOTE,
  TREADLE_DESELECT_ENGINE, /* Drops the plans whose name contains `text`. */
  TREADLE_LIMIT_WORKSPACE,
  TREADLE_LIMIT_SHARED_MEMORY,
  TREADLE_SELECT_ENGINE /* Keeps the plans that use an engine whose name contains `text`, or that of another such
                           filter. */
} treadle_filter_kind;

/* As a plan index: the plan that was built last, or the best one if none was. */
enum { TREADLE_SELECTED_PLAN = -1 };

typedef struct treadle_plan_info {
  const char* name;
  int64_t index;
  int64_t workspace_bytes;
  uint32_t numerical_notes; /* Bit i stands for the note of value i. */
  uint32_t behavior_notes;
  int64_t engine; /* With `configuration`, what treadle_graph_add_plan takes. */
  int64_t configuration;
  int32_t device; /* What it was planned for: an ordinal, the CPU, or CURRENT if it was planned without a device. */
  int32_t is_built;
} treadle_plan_info;

/* A setting of an engine. Both ends of its range are included. */
typedef struct treadle_knob {
  treadle_knob_type type;
  int64_t lowest;
  int64_t highest;
  int64_t step;
} treadle_knob;

typedef struct treadle_knob_value {
  treadle_knob_type type;
  int64_t value;
} treadle_knob_value;

/* A buffer that execution needs. */
typedef struct treadle_slot {
  const char* name;
  int64_t uid;
  int64_t bytes; /* The least that it must hold; 0 if that depends on device data. */
  int32_t tensor;
  uint32_t flags;
  treadle_data_type data_type;
} treadle_slot;

/* Runs a built graph on another shape. */
typedef struct treadle_override {
  int64_t uid;
  treadle_integers dims;
  treadle_integers strides;
} treadle_override;

typedef struct treadle_call {
  treadle_context context;
  int64_t plan;
  void* const* buffers; /* One for each slot, in their order. */
  size_t buffer_count;
  void* workspace;
  const int64_t* buffer_bytes; /* Optional: the size of each buffer and then of the workspace, -1 where unknown. */
  const treadle_override* overrides;
  size_t override_count;
} treadle_call;

typedef enum treadle_text_kind {
  TREADLE_TEXT_JSON,    /* The description, as treadle_graph_from_json reads it. */
  TREADLE_TEXT_EXPLAIN, /* The selected plan: which engine runs each step, and why the others declined. */
  TREADLE_TEXT_DOT      /* The graph, with the steps of the selected plan if there is one. */
} treadle_text_kind;

typedef enum treadle_report_kind {
  TREADLE_REPORT_OPS,         /* Every op with its ports, attributes and spellings. */
  TREADLE_REPORT_ENVIRONMENT, /* Versions, devices, and the CUDA libraries that were found. */
  TREADLE_REPORT_CACHE        /* The kernel cache, and how many kernels this process compiled. */
} treadle_report_kind;

/* ---- Direct calls: see docs/direct.md ---- */

typedef struct treadle_device_info {
  int32_t device;
  char name[256];
  int32_t architecture; /* Compute capability times ten. */
  int32_t sm_count;
  int64_t shared_bytes_per_block;
  int64_t l2_bytes;
  int64_t memory_bytes;
} treadle_device_info;

/* clang-format off */
/* F(name, parameters) for each function. Each is called treadle_<name> and returns a treadle_status. */
#define TREADLE_FUNCTIONS(F) \
  /* The message of this thread's latest failure. */ \
  F(last_error, (const char** message)) \
  /* JSON. */ \
  F(report, (treadle_report_kind kind, const char** json)) \
  F(set_logging, (int enabled)) \
  F(clear_cache, (void)) \
  /* Turns TREADLE_DEVICE_CURRENT into an ordinal or the CPU, and checks that the device exists. */ \
  F(device_resolve, (int32_t device, int32_t* resolved)) \
  F(device_properties, (int32_t device, const char** json)) \
  /* Memory for programs that have no allocator of their own. A copy goes either way, and waits for the stream. */ \
  F(allocate, (treadle_context context, size_t bytes, void** address)) \
  F(free, (treadle_context context, void* address)) \
  F(copy, (treadle_context context, void* to, const void* from, size_t bytes)) \
  F(synchronize, (treadle_context context)) \
  /* Every GPU. Finding none is no failure. */ \
  F(query_devices, (const treadle_device_info** devices, size_t* count)) \
  /* c[m, n] = alpha * a[m, k] * b[k, n] + beta * c, all row-major. A null `algorithm` is the fastest plan. */ \
  F(sgemm, (treadle_context context, int64_t m, int64_t n, int64_t k, float alpha, const float* a, int64_t lda, \
            const float* b, int64_t ldb, float beta, float* c, int64_t ldc, const char* algorithm)) \
  /* The same, but a and b may be rounded to TF32. */ \
  F(tf32_gemm, (treadle_context context, int64_t m, int64_t n, int64_t k, float alpha, const float* a, int64_t lda, \
                const float* b, int64_t ldb, float beta, float* c, int64_t ldc, const char* algorithm)) \
  /* The same, with a and b in fp16. */ \
  F(hgemm, (treadle_context context, int64_t m, int64_t n, int64_t k, float alpha, const void* a, int64_t lda, \
            const void* b, int64_t ldb, float beta, float* c, int64_t ldc, const char* algorithm)) \
  /* y[m] = alpha * a[m, n] * x[n] + beta * y. */ \
  F(gemv, (treadle_context context, int64_t m, int64_t n, float alpha, const float* a, int64_t lda, const float* x, \
           float beta, float* y, const char* algorithm)) \
  /* `sum` is on the device, as x is. */ \
  F(reduce_sum, (treadle_context context, int64_t n, const float* x, float* sum, const char* algorithm)) \
  /* Those that one of these five, such as "sgemm", has on a device, from the simplest up. */ \
  F(algorithms, (int32_t device, const char* call, const char* const** names, size_t* count)) \
  /* Checks a node's attributes. Sets bit i of `outputs` if such a node yields output i of its op. */ \
  F(node_outputs, (const treadle_node* node, uint64_t* outputs)) \
  /* Validates a description and infers what it leaves unset. */ \
  F(graph_create, (const treadle_description* description, treadle_graph** graph)) \
  F(graph_from_json, (treadle_bytes json, treadle_graph** graph)) \
  F(graph_destroy, (treadle_graph* graph)) \
  /* A tensor after inference; its arrays live as long as the graph. If it had no uid, `uid` is the one it got. */ \
  F(graph_tensor_count, (const treadle_graph* graph, size_t* count)) \
  F(graph_tensor, (const treadle_graph* graph, size_t index, treadle_tensor* tensor)) \
  /* In ascending order of uid. They live as long as the graph. */ \
  F(graph_slots, (const treadle_graph* graph, const treadle_slot** slots, size_t* count)) \
  /* A hash of the description, without its names. */ \
  F(graph_key, (const treadle_graph* graph, uint64_t* key)) \
  F(graph_text, (const treadle_graph* graph, treadle_text_kind kind, const char** text)) \
  /* Ranks the plans. With no modes it only sets the target, for treadle_graph_add_plan. */ \
  F(graph_plan, (treadle_graph* graph, const treadle_target* target, const treadle_heur_mode* modes, size_t count)) \
  /* Narrows the plan list, before or after it is made. */ \
  F(graph_filter, (treadle_graph* graph, treadle_filter_kind kind, int64_t value, const char* text)) \
  /* Fails, with the reasons, if no plan is left. */ \
  F(graph_check_support, (treadle_graph* graph)) \
  F(graph_plan_count, (treadle_graph* graph, int64_t* count)) \
  F(graph_plan_info, (treadle_graph* graph, int64_t plan, treadle_plan_info* info)) \
  /* For each engine that can run the graph's largest step, how many configurations it has. */ \
  F(graph_engines, (treadle_graph* graph, treadle_integers* configuration_counts)) \
  F(graph_add_plan, (treadle_graph* graph, int64_t engine, int64_t configuration)) \
  /* The same by knobs, of which a vendor's engine has several. Those that are left out take their defaults. */ \
  F(graph_engine_knobs, (treadle_graph* graph, int64_t engine, const treadle_knob** knobs, size_t* count)) \
  F(graph_plan_knobs, (treadle_graph* graph, int64_t plan, const treadle_knob_value** values, size_t* count)) \
  F(graph_add_plan_by_knobs, (treadle_graph* graph, int64_t engine, const treadle_knob_value* values, size_t count)) \
  /* Compiles and loads a plan, and selects it. */ \
  F(graph_build, (treadle_graph* graph, int64_t plan)) \
  /* Builds every plan, in parallel, and selects the best. */ \
  F(graph_build_all, (treadle_graph* graph)) \
  /* Compiles the best plan, and on the spare cores the kernels that other sizes are likely to choose. */ \
  F(graph_compile_ahead, (treadle_graph* graph)) \
  /* Loads the built plans on a device, so that the first call there costs no more than later ones. */ \
  F(graph_warm_up, (treadle_graph* graph, treadle_context context)) \
  /* Reads only the call's plan and overrides. */ \
  F(graph_workspace, (treadle_graph* graph, const treadle_call* call, int64_t* bytes)) \
  /* Asynchronous on a GPU. */ \
  F(graph_execute, (treadle_graph* graph, const treadle_call* call)) \
  /* Builds and times the plans on the call's buffers, and selects and remembers the fastest. Inputs are kept. */ \
  F(graph_autotune, (treadle_graph* graph, const treadle_call* call)) \
  /* Whether the plan that would run won an autotuning, in this process or an earlier one. */ \
  F(graph_is_tuned, (treadle_graph* graph, int32_t* is_tuned)) \
  /* Puts the call's work into an empty CUgraph or cudaGraph_t; later, gives that work other buffers. */ \
  F(graph_populate_cuda_graph, (treadle_graph* graph, const treadle_call* call, void* cuda_graph)) \
  F(graph_update_cuda_graph, (treadle_graph* graph, const treadle_call* call, void* cuda_graph)) \
  /* The description with the selected plan. A restored graph is ready to execute. */ \
  F(graph_serialize, (treadle_graph* graph, treadle_bytes* bytes)) \
  F(graph_deserialize, (treadle_bytes bytes, const treadle_target* target, treadle_graph** graph))
/* clang-format on */

#define TREADLE_DECLARE(name, parameters) TREADLE_API treadle_status treadle_##name parameters;
TREADLE_FUNCTIONS(TREADLE_DECLARE)
#undef TREADLE_DECLARE

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*) */

#endif
