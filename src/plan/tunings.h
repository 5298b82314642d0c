// The winners of autotuning, on disk. docs/serialization.md gives the format.
#pragma once

#include "plan/request.h"
#include "support/file_store.h"

namespace treadle {

struct Tuning {
  std::string winner;  ///< A plan's name. Empty if none is stored, or if it was measured with other versions.
  std::string remark;  ///< What was found, for explain().
};

/// For this graph and its shapes, this device and these filters.
Tuning find_tuning(const PlanRequest& request);
void store_tuning(const PlanRequest& request, const Plan& winner);

FileStore tuning_store();

}  // namespace treadle
