#include "graph/anchors/matmul.h"

#include "graph/builder.h"
#include "support/format.h"

namespace treadle {
namespace {

Dims batch_dims(const Dims& dims) { return {dims.begin(), dims.end() - 2}; }

Dims matrix_dims(Dims batch, int64_t rows, int64_t columns) {
  batch.insert(batch.end(), {rows, columns});
  return batch;
}

View matrix_view(Value value, const Dims& batch, Dtype accumulate) {
  if (widened(value.dtype()) != accumulate) value = cast(value, accumulate);
  const View view = value.builder->stored(value);
  return view.broadcast_to(matrix_dims(batch, view.dims.end()[-2], view.dims.back()));
}

}  // namespace

std::string Matmul::describe() const {
  return format("matmul {} {} x {} {}", name_of(a.dtype), a.dims, name_of(b.dtype), b.dims);
}

Value matmul(Value a, Value b, Dtype accumulate) {
  if (accumulate == Dtype::kBool) return cast(matmul(a, b, Dtype::kInt32), accumulate);
  const Dims batch = *broadcast_dims(batch_dims(a.dims()), batch_dims(b.dims()));
  auto product = std::make_shared<Matmul>();
  product->a = matrix_view(a, batch, accumulate);
  product->b = matrix_view(b, batch, accumulate);
  const Dims dims = matrix_dims(batch, product->rows(), product->columns());
  return a.builder->anchor(std::move(product), dims, accumulate);
}

}  // namespace treadle
