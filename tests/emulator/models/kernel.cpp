#include "ptx/kernel.cuh"

#include "models/models.h"

namespace treadle::kernels::ptx {

using namespace emulator;

int thread_index() { return current->index; }
int block_index() { return current->block->index; }
int block_count() { return launch->blocks; }
int cluster_rank() { return current->block->rank; }
int cluster_size() { return launch->cluster_size; }

void model::set_registers(int registers, bool grow) {
  const int before = current->warp->registers;
  if (registers < 24 || registers > 256 || registers % 8 != 0)
    fault("setmaxnreg takes a multiple of 8 from 24 to 256, not ", registers);
  if (grow ? registers < before : registers > before)
    fault("setmaxnreg cannot ", grow ? "grow" : "shrink", " from ", before, " registers to ", registers);
  converge("setmaxnreg", &registers, [](Warp& warp) {
    require_whole_warp(warp, "setmaxnreg");
    Block& block = *current->block;
    const int more = first_arguments<int>(warp) - warp.registers;
    while (more > block.spare_registers)
      suspend_among(block.register_waiters, [&] {
        return concat(more, " more registers a thread; the block can give one warp ", block.spare_registers);
      });
    block.spare_registers -= more;
    warp.registers += more;
    wake_all(block.register_waiters);
  });
}

void wait_for_prior_grid() { current->block->awaited_prior_grid = true; }

void nanosleep(uint32_t) {
  emulator::poll([] { return "the end of a loop that sleeps"; });
}

}  // namespace treadle::kernels::ptx

// Kernels are compiled with -fsanitize=integer-divide-by-zero, which calls this where the host would raise SIGFPE.
// NOLINTNEXTLINE(bugprone-reserved-identifier)
extern "C" void __ubsan_handle_divrem_overflow(void*, void*, void*) {
  treadle::emulator::fault("an integer division by zero");
}
