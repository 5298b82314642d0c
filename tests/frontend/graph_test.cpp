// The C++ interface, on the CPU. test_programs.py builds it without linking libtreadle, so it is loaded at first use.
#include <gtest/gtest.h>

#include <cmath>
#include <sstream>
#include <thread>
#include <treadle/score_modifiers.hpp>

namespace {

size_t allocations = 0;

}  // namespace

void* operator new(size_t size) {
  __atomic_fetch_add(&allocations, 1, __ATOMIC_RELAXED);
  return std::malloc(size);
}
void operator delete(void* address) noexcept { std::free(address); }
void operator delete(void* address, size_t /*size*/) noexcept { std::free(address); }

namespace treadle::graph {
namespace {

using Dims = std::vector<int64_t>;
using Floats = std::vector<float>;
using Pack = std::unordered_map<TensorPtr, void*>;

testing::AssertionResult fails_with(const error_t& error, error_code_t code, const char* words) {
  if (error == code && error.get_message().find(words) != std::string::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << error;
}

/// Programs derive from Graph.
class GraphTest : public testing::Test, public Graph {
 protected:
  GraphTest() {
    set_io_data_type(DataType_t::FLOAT)
        .set_intermediate_data_type(DataType_t::FLOAT)
        .set_compute_data_type(DataType_t::FLOAT);
  }

  TensorPtr input(const char* name, const Dims& dims) {
    Dims strides(dims.size(), 1);
    for (size_t axis = dims.size() - 1; axis > 0; --axis) strides[axis - 1] = strides[axis] * dims[axis];
    return tensor(Tensor_attributes().set_name(name).set_dim(dims).set_stride(strides));
  }
  TensorPtr sum(const TensorPtr& a, const TensorPtr& b) {
    TensorPtr result = pointwise(a, b, Pointwise_attributes().set_name("sum").set_mode(PointwiseMode_t::ADD));
    result->set_output(true);
    return result;
  }
  error_t build_on_cpu() { return build(Handle::cpu(), {HeurMode_t::A}); }
  error_t run(const Pack& pack) const {
    std::vector<double> workspace(get_workspace_size() / sizeof(double) + 1);
    return execute(Handle::cpu(), pack, workspace.data());
  }

  Floats ones_to_four_{1, 2, 3, 4};
  Floats result_ = Floats(4);
};

#define ASSERT_OK(expression) ASSERT_EQ(expression, error_code_t::OK)

TEST_F(GraphTest, ValidationFillsInTensorsAndBuildingGivesUids) {
  const TensorPtr a = input("a", {2, 3});
  const TensorPtr y = sum(a, input("b", {1, 3}));
  a->set_uid(1);
  ASSERT_OK(validate());
  EXPECT_EQ(y->get_name(), "sum::OUT_0");
  EXPECT_EQ(y->get_dim(), (Dims{2, 3}));
  EXPECT_EQ(y->get_data_type(), DataType_t::FLOAT);
  EXPECT_FALSE(y->has_uid());
  ASSERT_OK(build_operation_graph());
  EXPECT_EQ(get_variant_pack_uids_sorted(), (Dims{1, 2, 3}));
  Tensor_attributes found;
  ASSERT_OK(query_tensor_attributes_of_uid(y->get_uid(), found));
  EXPECT_EQ(found.get_stride(), (Dims{3, 1}));
}

TEST_F(GraphTest, AChangeAfterValidationIsBuilt) {
  const TensorPtr a = input("a", {2, 2});
  const TensorPtr y = sum(a, tensor(10.0F, ScalarType::COMPILE_TIME_CONST));
  ASSERT_OK(validate());
  *y = Tensor_attributes().set_dim({2, 2}).set_stride({1, 2});
  ASSERT_OK(build_on_cpu());
  ASSERT_OK(run({{a, ones_to_four_.data()}, {y, result_.data()}}));
  EXPECT_EQ(result_, (Floats{11, 13, 12, 14}));
}

TEST_F(GraphTest, AnUnusedTensorDoesNotTakeThePlaceOfUidZero) {
  const TensorPtr a = input("a", {4});
  const TensorPtr y = sum(a, a);
  a->set_uid(0);
  ASSERT_OK(build_on_cpu());
  const error_t error = run({{input("unused", {4}), ones_to_four_.data()}, {y, result_.data()}});
  EXPECT_TRUE(fails_with(error, error_code_t::INVALID_VARIANT_PACK, "'a' (uid 0)"));
}

TEST_F(GraphTest, ARefusedNodeIsReportedByValidation) {
  const TensorPtr y = pointwise(input("a", {4}), Pointwise_attributes().set_name("modeless"));
  ASSERT_NE(y, nullptr);
  y->set_output(true);
  EXPECT_TRUE(fails_with(validate(), error_code_t::ATTRIBUTE_NOT_SET, "modeless"));
  EXPECT_EQ(get_execution_plan_count(), 0);
  EXPECT_TRUE(fails_with(run({}), error_code_t::GRAPH_EXECUTION_FAILED, "not built"));
}

TEST_F(GraphTest, TakesSortedPointersAndMoreBuffersThanFitInline) {
  constexpr int kInputs = 100;
  TensorPtr y = input("first", {4});
  for (int index = 1; index < kInputs; ++index) {
    y = sum(y, input("next", {4}));
    y->set_output(index == kInputs - 1);
  }
  y->set_uid(-1);
  ASSERT_OK(build_on_cpu());
  std::vector<void*> buffers(kInputs + 1, ones_to_four_.data());
  buffers[0] = result_.data();
  std::vector<double> workspace(get_workspace_size() / sizeof(double) + 1);
  EXPECT_TRUE(fails_with(execute(Handle::cpu(), buffers.data(), kInputs, workspace.data()),
                         error_code_t::INVALID_VARIANT_PACK, "needs 101 buffers"));
  ASSERT_OK(execute(Handle::cpu(), buffers.data(), kInputs + 1, workspace.data()));
  EXPECT_EQ(result_, (Floats{100, 200, 300, 400}));
}

TEST_F(GraphTest, FiltersMayComeBeforeValidation) {
  deselect_workspace_greater_than(-1);
  const TensorPtr a = input("a", {4});
  sum(a, a);
  EXPECT_TRUE(build_on_cpu().is_bad());
}

TEST_F(GraphTest, ARestoredGraphRunsByUidFromSeveralThreads) {
  const TensorPtr a = input("a", {4});
  sum(a, a)->set_uid(7);
  a->set_uid(-3);
  ASSERT_OK(build_on_cpu());
  std::vector<uint8_t> bytes;
  ASSERT_OK(serialize(bytes));
  Graph restored;
  ASSERT_OK(restored.deserialize(Handle::cpu(), bytes));
  EXPECT_EQ(restored.key(), key());

  const auto work = [&] {
    Floats doubled(4);
    EXPECT_TRUE(restored.execute(Handle::cpu(), {{-3, ones_to_four_.data()}, {7, doubled.data()}}, nullptr).is_good());
    EXPECT_EQ(doubled, (Floats{2, 4, 6, 8}));
  };
  std::thread other(work);
  work();
  other.join();
}

TEST_F(GraphTest, BindingBuffersAllocatesNothing) {
  const treadle_slot slots[] = {{"a", 1, 16, 0, 0, 0}, {"b", 5, 16, 1, 0, 0}};
  const std::unordered_map<int64_t, void*> pack{{5, result_.data()}, {1, ones_to_four_.data()}, {9, nullptr}};
  const size_t before = allocations;
  detail::Call call({slots, 2}, Handle::cpu(), TREADLE_SELECTED_PLAN, nullptr);
  const bool is_bound = call.bind_all(pack).is_good();
  EXPECT_EQ(allocations, before);
  ASSERT_TRUE(is_bound);
  EXPECT_EQ(call.get()->buffers[1], result_.data());
}

TEST_F(GraphTest, ScoreModifiersMaskTheBand) {
  constexpr int64_t kQueries = 3;
  constexpr int64_t kKeys = 5;
  const TensorPtr q = input("q", {1, 1, kQueries, 1});
  const TensorPtr k = input("k", {1, 1, kKeys, 1});
  int traces = 0;
  const auto window = [&](const std::shared_ptr<Graph>& graph, const TensorPtr& score) {
    ++traces;
    return attn::score_modifiers::sliding_window_mask(graph, score, DiagonalAlignment_t::BOTTOM_RIGHT, 2, 0, kQueries,
                                                      kKeys, nullptr, nullptr);
  };
  const auto [o, stats] = sdpa(q, k, k, SDPA_attributes().set_generate_stats(false).set_score_mod(window));
  EXPECT_EQ(stats, nullptr);
  o->set_output(true).set_dim(q->get_dim()).set_stride(q->get_stride());
  EXPECT_EQ(traces, 0);
  ASSERT_OK(validate());
  ASSERT_OK(build_on_cpu());
  EXPECT_EQ(traces, 1);

  Floats zeros(kQueries);
  Floats values{1, 2, 4, 8, 16};
  Floats means(kQueries);
  ASSERT_OK(run({{q, zeros.data()}, {k, values.data()}, {o, means.data()}}));
  EXPECT_EQ(means, (Floats{3, 6, 12}));
}

TEST(Error, PrintsItsCodeAndMessage) {
  std::ostringstream text;
  text << error_t(error_code_t::INVALID_VALUE, "too large");
  EXPECT_EQ(text.str(), "INVALID_VALUE: too large");
}

TEST(Scalar, KeepsItsTypeAndEveryBitOfItsValue) {
  const Tensor_attributes large(int64_t{1} << 60 | 1);
  EXPECT_EQ(large.get_data_type(), DataType_t::INT64);
  EXPECT_EQ(std::get<int64_t>(*large.get_pass_by_value()), int64_t{1} << 60 | 1);
  EXPECT_FALSE(large.get_compile_time_constant());
}

TEST(Fractions, TakeWholeNumbersAndPairs) {
  EXPECT_EQ(Fractions({2, 3}).pairs(), (Dims{2, 1, 3, 1}));
  EXPECT_EQ(Fractions({{1, 2}, {3, 4}}).pairs(), (Dims{1, 2, 3, 4}));
}

}  // namespace
}  // namespace treadle::graph
