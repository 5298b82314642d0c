// One engine has both ladders. It gives no reason when it declines, as nobody asked for it.
#include "engines/ladder/rungs.h"
#include "graph/anchors/matmul.h"

namespace treadle {

extern const Engine kLadder{"ladder", Engine::Family::kTuned, [](const Step& step, const Target& target) {
                              return step.anchor<Matmul>() != nullptr ? ladder::offer_gemm(step, target)
                                                                      : ladder::offer_sum(step, target);
                            }};

}  // namespace treadle
