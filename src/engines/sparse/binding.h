// From the anchors over lists of keys to the parameters and the source of their kernels.
#pragma once

#include "engines/attention/binding.h"
#include "graph/anchors/listed.h"

namespace treadle::attention::listed {

namespace gpu = device::listed;

void fill(Binder& binder, gpu::Lists& member, const Attention& attention, const KeyLists& lists);
void fill(Binder& binder, gpu::ListScores& member, const ListedScores& anchor);
void fill(Binder& binder, gpu::ListBackward& member, const ListedBackward& anchor);

std::string_view spelling_of(Weighting weighting);

/// `kernel` is a template of kernels/sparse/`header` that takes Config. `launch` lacks only its arguments.
KernelCall call_of(std::string_view name, std::string_view header, std::string_view kernel, StructWriter config,
                   const Attention& attention, const Binder& binder, Launch launch);

/// The QueryRuns of so many queries, with the empty ones.
int64_t query_runs(const Attention& attention, const KeyLists& lists, int64_t size);
/// The HeadTiles of at most so many rows.
int64_t head_tiles(const Attention& attention, const KeyLists& lists, int64_t rows);

}  // namespace treadle::attention::listed
