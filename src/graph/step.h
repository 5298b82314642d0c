// The unit of work that an engine takes or declines.
#pragma once

#include <memory>
#include <string>

#include "graph/expression.h"

namespace treadle {

/// Work that is more than a map or a reduction, and has kernels of its own: see graph/anchors/.
class Anchor {
 public:
  virtual ~Anchor() = default;

  /// For explain(): "matmul [16, 128, 512] x [16, 512, 128]".
  virtual std::string describe() const = 0;
  /// The planner orders steps and reuses workspace by these, so they list every buffer, those in expressions too.
  virtual std::vector<BufferId> reads() const = 0;
  virtual std::vector<BufferId> writes() const { return {}; }
  /// Whether one kernel could compute this and `other`, whose result has the same dims.
  virtual bool shares_work_with(const Anchor& /*other*/) const { return false; }
};

/// Reductions whose results the body does not use.
struct Reduction {
  struct Input {
    int yield;  ///< Which of the body's results is reduced.
    Reducer reducer;
    Dtype dtype;
  };

  AxisSet axes = 0;
  std::vector<Input> inputs;
  /// Over the body's dims with 1 on `axes`. Its anchor i is the reduced input i. It ends in stores.
  Expression tail;
};

/// Runs of `size` points along `axis`, whose extent is a multiple of that.
struct Block {
  int axis = 0;
  int size = 0;

  explicit operator bool() const { return size != 0; }
  bool operator==(const Block&) const = default;
};

/// A step that every engine declines is cut into simpler ones. The generic and CPU engines take every simplest step:
///  - one anchor, with a body of pointwise terms and stores; or
///  - such a body alone; or
///  - such a body with one entry in `reductions`.
struct Step {
  /// The body's anchor i is the result of anchors[i]. An anchor that writes its own outputs has an empty body.
  std::vector<std::shared_ptr<const Anchor>> anchors;
  Expression body;
  AxisSet row_axes = 0;  ///< What the body's kRowReduce terms run over.
  Block block;           ///< What its kBlockReduce and kBlockScatter terms run over.
  std::vector<Reduction> reductions;

  /// The first anchor, if it is a T.
  template <class T>
  const T* anchor() const {
    return anchors.empty() ? nullptr : dynamic_cast<const T*>(anchors.front().get());
  }
  bool is_pointwise_after_anchor() const { return row_axes == 0 && !block && reductions.empty(); }
};

}  // namespace treadle
