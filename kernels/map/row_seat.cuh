// Where a thread stands in a kernel that holds whole rows.
#pragma once

#include "map/skew.cuh"
#include "map/team.cuh"

namespace treadle::kernels::map {

template <class Config, class Body>
struct RowSeat : Seat<Config, Body::kRank> {
  using Base = Seat<Config, Body::kRank>;
  using Offset = typename Config::Offset;
  using Points = MaybeSkewed<Config, Body::kRank, typename Base::Points>;

  const Operands<Body>& operands;

  template <class Params>
  TREADLE_DEVICE explicit RowSeat(const Params& params) : Base(params.shape, params.box), operands(params.body) {}

  TREADLE_DEVICE Points points(const typename Base::Place& row) const {
    const auto plain = Base::points(row, this->split * this->batch());
    if constexpr (Config::kLead >= 0) {
      const Offset members = this->team.members, extent = this->box.extents[Body::kRank - 1].value;
      return Points::template of<ElementAt<Body, Config::kLead>>(plain, row, extent, operands[Config::kLead],
                                                                 this->split * members + this->team.member,
                                                                 members * Offset(this->shape.splits.value));
    } else {
      return plain;
    }
  }
};

}  // namespace treadle::kernels::map
