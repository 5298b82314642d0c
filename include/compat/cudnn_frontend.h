// The original's header, for programs written for it. See docs/migration.md.
#pragma once

#include "cudnn_frontend_utils.h"
#include "treadle/score_modifiers.hpp"
#include "treadle/treadle.hpp"
