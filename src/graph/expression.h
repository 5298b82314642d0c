// Fused pointwise work: straight-line code that is evaluated at every point of a box of indices.
#pragma once

#include <array>
#include <vector>

#include "graph/view.h"

namespace treadle {

// clang-format off
// X(Name, arguments). Arguments and result have one widened type, except where a comment says otherwise.
// Integers wrap; they divide towards zero, and by zero to zero. Min and Max pass NaN on.
#define TREADLE_FUNCTIONS_OF_ANY_NUMBER(X) X(Add, 2) X(Sub, 2) X(Mul, 2) X(Div, 2) X(Neg, 1)
#define TREADLE_FUNCTIONS_OF_REALS_AND_INTEGERS(X) X(Mod, 2) X(Min, 2) X(Max, 2) X(Abs, 1)
#define TREADLE_FUNCTIONS_OF_REALS(X) \
  X(Pow, 2) X(Floor, 1) X(Ceil, 1) X(Exp, 1) X(Expm1, 1) X(Log, 1) X(Log1p, 1) X(Sqrt, 1) X(Rsqrt, 1) X(Sin, 1) \
  X(Cos, 1) X(Tan, 1) X(Tanh, 1) X(Sigmoid, 1) X(Erf, 1)
// Of integers. ShiftRight keeps the sign.
#define TREADLE_FUNCTIONS_OF_BITS(X) X(BitAnd, 2) X(ShiftRight, 2)
// From reals or integers to bool.
#define TREADLE_COMPARISONS(X) X(Equal, 2) X(NotEqual, 2) X(Less, 2) X(LessEqual, 2)
#define TREADLE_FUNCTIONS_OF_BOOLS(X) X(And, 2) X(Or, 2) X(Not, 1)
// Select(bool, T, T). Random(seed, offset, index), all int64, is kernels/numeric/philox.h's uniform fp32.
// Imag(complex) is of the real type, and Pair(real, real) of the complex one.
#define TREADLE_MIXED_FUNCTIONS(X) X(Select, 3) X(Random, 3) X(Imag, 1) X(Pair, 2)
#define TREADLE_POINTWISE_FUNCTIONS(X) \
  TREADLE_FUNCTIONS_OF_ANY_NUMBER(X) TREADLE_FUNCTIONS_OF_REALS_AND_INTEGERS(X) TREADLE_FUNCTIONS_OF_REALS(X) \
  TREADLE_FUNCTIONS_OF_BITS(X) TREADLE_COMPARISONS(X) TREADLE_FUNCTIONS_OF_BOOLS(X) TREADLE_MIXED_FUNCTIONS(X)
// clang-format on

enum class Function : uint8_t {
#define TREADLE_FUNCTION_ENUMERATOR(Name, arguments) k##Name,
  TREADLE_POINTWISE_FUNCTIONS(TREADLE_FUNCTION_ENUMERATOR)
#undef TREADLE_FUNCTION_ENUMERATOR
};

/// Over a widened type other than bool. Over no elements each gives its identity.
enum class Reducer : uint8_t {
  kSum,
  kProduct,
  kMin,
  kMax,
  kSquaredDeviation,  ///< The sum of squares about the mean, computed without cancellation. Reals only.
};

/// "Add", "Sum": the names of their types in kernels/fusion/.
std::string_view name_of(Function function);
std::string_view name_of(Reducer reducer);

/// Something outside an expression that its terms read or write. Its view has the expression's dims, with stride 0
/// wherever it is broadcast or the extent is 1.
struct Operand {
  enum class Role : uint8_t {
    kLoad,
    kStore,      ///< One that is broadcast along an axis stores a value that is constant along it; write it once.
    kGather,     ///< Read at a computed offset from the view's first element; its strides are all 0.
    kScatter,    ///< Written likewise.
    kHostValue,  ///< One element of host memory, which goes into the launch arguments.
    kParameter,  ///< A number known when planning, in `bits`; it stays out of the source so that kernels are shared.
    kIndex,      ///< No memory: its value is the view's offset plus the point's coordinates times its strides.
  };
  Role role;
  View view;
  uint64_t bits = 0;

  bool is_strided_memory() const { return role == Role::kLoad || role == Role::kStore; }
  bool is_memory() const { return is_strided_memory() || role == Role::kGather || role == Role::kScatter; }
  bool is_written() const { return role == Role::kStore || role == Role::kScatter; }
};

/// One line of an expression. Arguments are earlier terms.
struct Term {
  enum class Kind : uint8_t {
    kRead,      ///< The value of operand `index`.
    kConstant,  ///< `constant`, in a widened real, integer or bool type.
    kAnchor,    ///< Value `index` that the kernel supplies: an accumulator, a score, a finished reduction.
    /// One of the two types is widened. To floats it rounds to nearest even (E8M0 upwards), saturating at 8 bits and
    /// under; to integers it rounds likewise and saturates, with NaN as 0; to bool it tests for zero; from complex it
    /// takes the real part.
    kCast,
    kApply,
    kGather,       ///< (offset, mask): an element of operand `index`; where the mask is false, zero bits and no access.
    kRowReduce,    ///< `reducer` over the step's row axes, known at every point of the row.
    kBlockReduce,  ///< `reducer` over the step's block, known at every point of the block.
    kBlockHadamard,  ///< The step's block times Sylvester's matrix of ones and minus ones.
    kBlockSwap,      ///< The value at the same place in the other half of the step's block.
    kStore,          ///< (value) to operand `index`, whose type it has.
    kScatter,        ///< (value, offset, mask) to operand `index`. No two points write one element.
    kBlockScatter,   ///< The same, at the first point of each of the step's blocks only.
    kYield,          ///< (value) is result `index`, for the kernel: a score, or the input of a reduction.
  };
  static constexpr int kNone = -1;

  Kind kind;
  Dtype dtype;
  std::array<int, 3> arguments{kNone, kNone, kNone};
  int index = 0;
  Function function{};
  Reducer reducer{};
  double constant = 0;
};

/// Terms say nothing of axes, so engines are free to reorder and merge those.
struct Expression {
  /// The planner keeps every expression within these.
  static constexpr int kMaxOperands = 24;
  static constexpr int kMaxRank = 12;

  Dims dims;
  std::vector<Operand> operands;
  std::vector<Term> terms;

  int count(Term::Kind kind) const;
  /// What one evaluation over the box must read and write.
  int64_t bytes_moved() const;

  /// `axes` from the slowest to the fastest, as the operands with the most bytes lay them out.
  AxisList memory_order(AxisSet axes = ~AxisSet{0}) const;

  struct Regrouped;
  /// Puts the axes in the order of `groups`, and within each group drops those of extent 1 and merges neighbours where
  /// every operand allows it. A group keeps its row-major numbering of points, and at least one axis. Axes in no group
  /// are dropped, and so fixed at 0.
  Regrouped regroup(const std::vector<AxisList>& groups) const;
};

struct Expression::Regrouped {
  Expression expression;
  std::vector<int> group_ranks;
};

}  // namespace treadle
