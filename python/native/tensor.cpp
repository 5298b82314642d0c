// treadle.tensor.
#include "common.h"

namespace treadle::python {
namespace {

nb::object to_json(const Tensor_attributes& tensor) {
  nb::dict fields;
  fields["name"] = tensor.get_name();
  fields["data_type"] = enum_name(tensor.get_data_type());
  fields["dim"] = tensor.get_dim();
  fields["stride"] = tensor.get_stride();
  fields["is_virtual"] = tensor.get_is_virtual();
  fields["is_pass_by_value"] = tensor.get_is_pass_by_value();
  fields["uid"] = tensor.get_uid();
  return nb::module_::import_("json").attr("dumps")(fields);
}

}  // namespace

void bind_tensor(nb::module_& module) {
  using Tensor = Tensor_attributes;
  constexpr auto kSelf = nb::rv_policy::none;
  nb::class_<Tensor>(module, "tensor", nb::dynamic_attr(), nb::is_weak_referenceable(),
                     "A tensor of a graph. Each setter returns it, so calls chain.")
      .def(nb::init<>())
      .def("get_name", &Tensor::get_name)
      .def("set_name", &Tensor::set_name, "name"_a, kSelf)
      .def("get_data_type", &Tensor::get_data_type)
      .def(
          "set_data_type",
          [](Tensor& tensor, nb::handle type) -> Tensor& { return tensor.set_data_type(to_data_type(type)); },
          "data_type"_a = nb::none(), kSelf, "Also takes a PyTorch or NumPy type.")
      .def("get_dim", &Tensor::get_dim, "Empty until it is set or the graph is validated.")
      .def("set_dim", &Tensor::set_dim, "dim"_a, kSelf)
      .def_prop_ro("dim", &Tensor::get_dim)
      .def("get_stride", &Tensor::get_stride, "In elements. Empty until it is set or the graph is validated.")
      .def("set_stride", &Tensor::set_stride, "stride"_a, kSelf)
      .def_prop_ro("stride", &Tensor::get_stride)
      .def("get_is_virtual", &Tensor::get_is_virtual)
      .def("set_is_virtual", &Tensor::set_is_virtual, "is_virtual"_a, kSelf)
      .def("set_output", &Tensor::set_output, "is_output"_a, kSelf, "An output has a buffer: it is not virtual.")
      .def("get_is_pass_by_value", &Tensor::get_is_pass_by_value)
      .def("set_is_pass_by_value", &Tensor::set_is_pass_by_value, "is_pass_by_value"_a, kSelf)
      .def("get_has_compile_time_constant", &Tensor::get_has_compile_time_constant)
      .def("get_uid", &Tensor::get_uid, "0 until it is set or the operation graph is built.")
      .def("set_uid", &Tensor::set_uid, "uid"_a, kSelf)
      .def("get_reordering_type", &Tensor::get_reordering_type)
      .def("set_reordering_type", &Tensor::set_reordering_type, "reordering_type"_a, kSelf)
      .def("get_alignment", &Tensor::get_alignment)
      .def("set_alignment", &Tensor::set_alignment, "alignment"_a, kSelf, "Of the buffer's address, in bytes.")
      .def("get_vector_count", &Tensor::get_vector_count)
      .def("get_vector_dimension", &Tensor::get_vector_dimension)
      .def("set_vector_count_and_dimension", &Tensor::set_vector_count_and_dimension, "count"_a, "dimension"_a, kSelf)
      .def("set_ragged_offset", &Tensor::set_ragged_offset, "ragged_offset"_a.none(), kSelf)
      .def("set_ragged_offset_multiplier", &Tensor::set_ragged_offset_multiplier, "multiplier"_a, kSelf)
      .def("set_is_bool_array", &Tensor::set_is_bool_array, "is_bool_array"_a, kSelf,
           "Says that a BOOLEAN tensor has a byte for each element, also where masks are otherwise packed into bits.")
      .def("__repr__", &to_json, nb::sig("def __repr__(self) -> str"));
}

}  // namespace treadle::python
