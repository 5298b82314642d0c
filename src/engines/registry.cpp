#include "engines/engine.h"

namespace treadle {

#define TREADLE_ENGINE(engine) extern const Engine engine;
#include "engines/engines.inc"
#undef TREADLE_ENGINE

std::span<const Engine* const> all_engines() {
  static const Engine* const engines[] = {
#define TREADLE_ENGINE(engine) &(engine),
#include "engines/engines.inc"
#undef TREADLE_ENGINE
  };
  return engines;
}

}  // namespace treadle
