#include "ptx/math.cuh"
#include "test_kernel.cuh"

namespace treadle::kernels {

// Each thread appends Function::apply(x, y, z) of its column of the three input rows to `results`.
template <class In, class Out, class Function>
struct Elementwise : TestKernel<kWarpThreads> {
  struct Params {
    const In* inputs;
    Out* results;
  };

  static TREADLE_DEVICE void run(const Params& p) {
    const int count = ptx::block_count() * kWarpThreads;
    const In* x = p.inputs + ptx::block_index() * kWarpThreads + ptx::lane_index();
    Rows<Out> rows(p.results, count);
    Function::apply(rows, ptx::load_global(x), ptx::load_global(x + count), ptx::load_global(x + 2 * count));
  }
};

#define TEST_FUNCTION(Name, ...)                                          \
  struct Name {                                                           \
    template <class Out, class In>                                        \
    static TREADLE_DEVICE void apply(Rows<Out>& rows, In x, In y, In z) { \
      using namespace ptx;                                                \
      rows.append(__VA_ARGS__);                                           \
    }                                                                     \
  };

TEST_FUNCTION(Library, ptx::exp(x), ptx::expm1(x), ptx::log(y), ptx::log1p(y), ptx::sqrt(y), ptx::rsqrt(y), ptx::sin(x),
              ptx::cos(x), ptx::tan(x), ptx::tanh(x), ptx::erf(x), ptx::floor(x), ptx::ceil(x), ptx::rint(x),
              ptx::abs(x), ptx::pow(y, x), ptx::fmod(x, y), ptx::fma(y, y, z))
TEST_FUNCTION(Approximations, exp2_approx(x), log2_approx(y), rcp_approx(y), rsqrt_approx(y), tanh_approx(x))
TEST_FUNCTION(Extremes, ptx::min(x, y), ptx::max(x, y), min_nan(x, y), max_nan(x, y))
TEST_FUNCTION(Bits, mul_high(x, y), mul_high(uint64_t(x) << 32 | y, uint64_t(z)), prmt(x, y, z), ptx::clz(x),
              ptx::popc(x), and_xor(x, y, z))
TEST_FUNCTION(ToIntegers, to_int32(x), to_int64(x), bit_cast<uint32_t>(round_to_tf32(y)))
template <class T>
TEST_FUNCTION(Pack, pack<T>(x, y))
template <class T>
TEST_FUNCTION(Widen, to_float(T{x}))
template <class T>
TEST_FUNCTION(Unpack, unpack_to_half2<T>(x))
template <class T>
TEST_FUNCTION(Packed, add_packed<T>(x, y), mul_packed<T>(x, y), max_packed<T>(x, y), fma_packed<T>(x, y, z))

}  // namespace treadle::kernels
