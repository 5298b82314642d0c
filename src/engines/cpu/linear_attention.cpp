// Linear attention on the CPU: a token at a time, and a task for each state.
#include "graph/anchors/linear_attention.h"

#include <Eigen/Core>
#include <algorithm>

#include "engines/cpu/evaluator.h"
#include "engines/cpu/indices.h"
#include "engines/engine.h"
#include "kernels/linear_attention/params.h"
#include "support/parallel.h"

namespace treadle::cpu {
namespace {

template <class Real>
class Recurrent {
 public:
  Recurrent(const LinearAttention& anchor, const Addresses& addresses)
      : anchor_(anchor), addresses_(addresses), state_(anchor.rows, Vector(anchor.columns())) {}

  void run_sequence(int64_t sequence, int64_t head) {
    head_ = head;
    const auto& indices = anchor_.state_indices;
    const int64_t index = indices ? integer_at(*indices, addresses_, sequence) : sequence;
    const auto has_it = [&](const std::optional<View>& states) {
      return states && index >= 0 && index < states->dims[0];
    };
    for (int64_t row = 0; row < anchor_.rows; ++row) {
      state_[row].setZero();
      if (const auto& states = anchor_.initial_state; has_it(states))
        read(*states, row_of(*states, index, row), state_[row]);
    }
    const int64_t start = start_of(sequence), length = start_of(sequence + 1) - start;
    for (int64_t i = 0; i < length; ++i) {
      const int64_t token = start + (anchor_.is_reversed ? length - 1 - i : i);
      if (!anchor_.is_reversed) keep_checkpoint(token);
      take_token(token);
      if (anchor_.is_reversed) keep_checkpoint(token);
    }
    if (has_it(anchor_.final_state)) store_state(*anchor_.final_state, index);
  }

  void clear_unused_tokens() {
    o_.setZero();
    recalled_.setZero();
    const int64_t first = start_of(0), end = start_of(anchor_.sequences.count);
    for (int64_t token = 0; token < anchor_.sequences.tokens; ++token) {
      if (token >= first && token < end) continue;
      for (head_ = 0; head_ < anchor_.heads; ++head_) store_results(token);
    }
  }

 private:
  using Vector = Eigen::Array<Real, Eigen::Dynamic, 1>;
  using OtherReal = std::conditional_t<std::is_same_v<Real, float>, double, float>;

  int64_t start_of(int64_t sequence) const {
    const auto& [count, tokens, offsets] = anchor_.sequences;
    if (!offsets) return sequence * (tokens / std::max<int64_t>(count, 1));
    return std::clamp<int64_t>(integer_at(*offsets, addresses_, sequence), 0, tokens);
  }

  void take_token(int64_t token) {
    load_token(token);
    for (int64_t row = 0; row < anchor_.rows; ++row) {
      Vector& state = state_[row];
      if (!anchor_.is_reversed) decay(row);
      const auto read_out = [&] {
        o_[row] = (state * q_).sum() * static_cast<Real>(anchor_.scale);
        if (anchor_.skip) o_[row] += skip_[0] * v_[row];
      };
      if (anchor_.probe) recalled_[row] = (state * probe_).sum();
      if (anchor_.o && anchor_.reads_first) read_out();
      if (anchor_.extra_k) state += extra_v_[row] * extra_k_;
      if (!anchor_.probe && (anchor_.erases || anchor_.recalled)) recalled_[row] = (state * k_).sum();
      if (anchor_.erases || anchor_.v) state += strength_[0] * (v_[row] - (anchor_.erases ? recalled_[row] : 0)) * k_;
      if (anchor_.o && !anchor_.reads_first) read_out();
      if (anchor_.is_reversed) decay(row);
    }
    store_results(token);
  }

  void decay(int64_t row) {
    if (decay_.size() == 1 || anchor_.decays_rows) {
      state_[row] *= decay_[anchor_.decays_rows ? row : 0];
    } else {
      state_[row] *= decay_;
    }
  }

  int64_t row_of(const View& states, int64_t index, int64_t row) const {
    return index * states.strides[0] + head_ * states.strides[1] + row * states.strides[2];
  }

  void store_state(const View& states, int64_t index) {
    for (int64_t row = 0; row < anchor_.rows; ++row) write(states, row_of(states, index, row), state_[row]);
  }

  void keep_checkpoint(int64_t token) {
    const int64_t interval = anchor_.checkpoint_interval;
    if (anchor_.checkpoints && token % interval == 0) store_state(*anchor_.checkpoints, token / interval);
  }

  int64_t offset_of(const View& view, int64_t token) const {
    return token * view.strides[0] + head_ / (anchor_.heads / view.dims[1]) * view.strides[1];
  }

  void load_token(int64_t token) {
    const auto load = [&](const std::optional<View>& view, Vector& to) {
      if (view) read(*view, offset_of(*view, token), to);
    };
    read(anchor_.k, offset_of(anchor_.k, token), k_);
    load(anchor_.q, q_);
    load(anchor_.v, v_);
    load(anchor_.strength, strength_);
    if (anchor_.skip) read(*anchor_.skip, offset_of(*anchor_.skip, 0), skip_);
    load(anchor_.log_decay, decay_);
    load(anchor_.probe, probe_);
    load(anchor_.extra_k, extra_k_);
    load(anchor_.extra_v, extra_v_);
    if (anchor_.log_decay) decay_ = decay_.unaryExpr([](Real x) { return std::exp(x); });
    if (!anchor_.normalizes) return;
    for (Vector* x : {&q_, &k_})
      *x /= std::sqrt(x->square().sum() + static_cast<Real>(kernels::linear::kLengthEpsilon));
  }

  void store_results(int64_t token) {
    if (anchor_.o) write(*anchor_.o, offset_of(*anchor_.o, token), o_);
    if (anchor_.recalled) write(*anchor_.recalled, offset_of(*anchor_.recalled, token), recalled_);
  }

  // These move a run along the view's last axis.

  void read(const View& view, int64_t first, Vector& to) {
    to.resize(view.dims.back());
    const bool is_real = widened(view.dtype) == anchor_.real;
    read_widened(view.dtype, addresses_[view.address()], first, view.strides.back(), to.size(),
                 is_real ? static_cast<void*>(to.data()) : other_.data());
    if (!is_real) std::copy_n(other_.begin(), to.size(), to.begin());
  }

  void write(const View& view, int64_t first, const Vector& from) {
    const bool is_real = widened(view.dtype) == anchor_.real;
    if (!is_real) std::copy(from.begin(), from.end(), other_.begin());
    write_narrowed(view.dtype, addresses_[view.address()], first, view.strides.back(), from.size(),
                   is_real ? static_cast<const void*>(from.data()) : other_.data());
  }

  const LinearAttention& anchor_;
  const Addresses& addresses_;
  int64_t head_ = 0;
  std::vector<Vector> state_;
  Vector q_, k_, skip_, probe_, extra_k_, extra_v_;
  Vector v_ = Vector::Zero(anchor_.rows), o_ = v_, recalled_ = v_;
  Vector strength_ = Vector::Ones(1), decay_ = strength_;
  std::array<OtherReal, Recurrence::kMostFeatures> other_{};
};

template <class Real>
void run(const LinearAttention& anchor, const Addresses& addresses) {
  Recurrent<Real>(anchor, addresses).clear_unused_tokens();
  parallel_for(anchor.sequences.count * anchor.heads, 1, [&](int64_t begin, int64_t end) {
    Recurrent<Real> recurrent(anchor, addresses);
    for (int64_t state = begin; state < end; ++state)
      recurrent.run_sequence(state / anchor.heads, state % anchor.heads);
  });
}

Offer offer(const Step& step, const Target& /*target*/) {
  const auto* anchor = step.anchor<LinearAttention>();
  if (anchor == nullptr || anchor->gates) return {};
  const auto call = [anchor](const Addresses& addresses) {
    anchor->real == Dtype::kFloat64 ? run<double>(*anchor, addresses) : run<float>(*anchor, addresses);
  };
  return {{{.name = "recurrent", .emit = [call] { return std::vector<Action>{HostCall(call)}; }}}};
}

}  // namespace
}  // namespace treadle::cpu

namespace treadle {

extern const Engine kCpuLinearAttention{"cpu_linear_attention", Engine::Family::kCpu, cpu::offer};

}  // namespace treadle
