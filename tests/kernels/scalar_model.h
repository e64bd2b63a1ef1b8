// The decoder of cpu/decoder.h, one token and one multiplication at a time.
#pragma once

#include <algorithm>
#include <cmath>
#include <map>

#include "cpu/decoder.h"
#include "data.h"

namespace tlu::test {

// With doubles nothing is rounded. With floats, activations and the cache are also rounded where the kernels
// round them. So the two differ by about as much as the kernels may.
template <class Real>
class ScalarModel {
 public:
  using Vector = std::vector<Real>;

  // `weights` holds the values of each matrix, by the address of its data.
  ScalarModel(const Segment& segment, const std::map<const void*, Floats>& weights)
      : segment_(segment), decoder_(*segment.decoder), weights_(weights) {}

  // The token at `index` of the segment. `state` holds the values of the layer's state, which it brings
  // forward.
  Vector run_layer(int depth, int index, Vector& state, Vector hidden) const {
    const Layer& layer = decoder_.layers[depth];
    for (const Branch& branch : layer.branches)
      add(hidden, 1, run_branch(branch, depth, index, state, hidden));
    for (Real& value : hidden) value *= layer.scale;
    return hidden;
  }

  Vector run_head(const Vector& hidden) const {
    Vector logits = project(decoder_.head, normalize(hidden, decoder_.norm));
    for (Real& logit : logits) logit = apply_softcap(logit * decoder_.logit_scale, decoder_.logit_softcap);
    return logits;
  }

 private:
  static constexpr bool kRounds = sizeof(Real) == sizeof(float);

  static Real apply_softcap(Real x, Real cap) { return cap > 0 ? cap * std::tanh(x / cap) : x; }

  static Real sigmoid(Real x) { return 1 / (1 + std::exp(-x)); }

  static void add(Vector& sum, Real scale, const Vector& x) {
    for (size_t i = 0; i < x.size(); ++i) sum[i] += scale * x[i];
  }

  static Real activate(Activation activation, Real x) {
    if (activation == Activation::kSilu) return x / (1 + std::exp(-x));
    return x * (1 + std::tanh(Real(std::sqrt(2 / M_PI)) * (x + Real(0.044715) * x * x * x))) / 2;
  }

  Vector run_branch(const Branch& branch, int depth, int index, Vector& state, const Vector& input) const {
    const Vector x = normalize(input, branch.before);
    Vector y(x.size()), out(x.size());
    if (auto* block = std::get_if<Attention>(&branch.block)) y = attend(*block, depth, index, state, x);
    if (auto* block = std::get_if<Convolution>(&branch.block))
      y = run_convolution(*block, snapshot(state, index), x);
    if (auto* block = std::get_if<DeltaRule>(&branch.block))
      y = run_delta_rule(*block, snapshot(state, index), x);
    if (auto* block = std::get_if<Dense>(&branch.block)) y = run_dense(*block, x);
    if (auto* block = std::get_if<Experts>(&branch.block)) y = run_experts(*block, x);
    if (auto* block = std::get_if<Parallel>(&branch.block)) {
      for (const Branch& inner : block->branches) add(y, 1, run_branch(inner, depth, index, state, x));
    }
    if (auto* block = std::get_if<PerLayerGate>(&branch.block)) {
      Vector gate = project(block->linears[PerLayerGate::kGate], x);
      const float* own = segment_.per_layer + (index * decoder_.layers.size() + depth) * gate.size();
      for (size_t i = 0; i < gate.size(); ++i) gate[i] = activate(block->activation, gate[i]) * own[i];
      y = project(block->linears[PerLayerGate::kOutput], gate);
    }
    add(out, branch.scale, normalize(y, branch.after));
    return out;
  }

  // The target among two snapshots. It starts as the source.
  Real* snapshot(Vector& state, int index) const {
    const size_t size = state.size() / 2;
    if (index == 0) std::copy_n(&state[segment_.source * size], size, &state[segment_.target * size]);
    return &state[segment_.target * size];
  }

  static Vector convolve(const Taps& taps, Real* recent, const Vector& x) {
    Vector rows(recent, recent + (taps.count - 1) * taps.channels), out(taps.channels);
    rows.insert(rows.end(), x.begin(), x.begin() + taps.channels);
    for (int64_t i = 0; taps.bias && i < taps.channels; ++i) out[i] = taps.bias[i];
    for (size_t i = 0; i < rows.size(); ++i) out[i % taps.channels] += taps.weights[i] * rows[i];
    std::copy(rows.begin() + taps.channels, rows.end(), recent);
    return out;
  }

  Vector run_convolution(const Convolution& block, Real* state, const Vector& x) const {
    Vector projected = project(block.linears[Convolution::kInput], x);
    for (size_t i = 0; i < x.size(); ++i) projected[i] *= projected[2 * x.size() + i];
    Vector y = convolve(block.taps, state, projected);
    for (size_t i = 0; i < x.size(); ++i) y[i] *= projected[x.size() + i];
    return project(block.linears[Convolution::kOutput], y);
  }

  Vector run_delta_rule(const DeltaRule& block, Real* state, const Vector& x) const {
    Vector mixed = convolve(block.taps, state, project(block.linears[DeltaRule::kMixed], x));
    for (Real& value : mixed) value *= sigmoid(value);
    const int size = block.key_dim, keys = block.key_heads() * size;
    for (int first = 0; first < 2 * keys; first += size) {
      Real squares = 1e-6;
      for (int i = first; i < first + size; ++i) squares += mixed[i] * mixed[i];
      for (int i = first; i < first + size; ++i) mixed[i] /= std::sqrt(squares * (first < keys ? size : 1));
    }
    const Vector rates = project(block.linears[DeltaRule::kRate], x),
                 decays = project(block.linears[DeltaRule::kDecay], x);
    Vector out(block.values());
    for (int row = 0; row < block.values(); ++row) {
      const int head = row / block.value_dim();
      const Real *query = &mixed[head / (block.value_heads() / block.key_heads()) * size],
                 *key = query + keys;
      const Real decay =
          std::pow(1 + std::exp(decays[head] + block.decay_biases[head]), block.decay_scales[head]);
      Real *memory = state + block.memory_offset() + row * size, surprise = mixed[2 * keys + row];
      for (int i = 0; i < size; ++i) surprise -= (memory[i] *= decay) * key[i];
      for (int i = 0; i < size; ++i)
        out[row] += (memory[i] += sigmoid(rates[head]) * surprise * key[i]) * query[i];
    }
    out = normalize(out, block.norm);
    const Vector gates = project(block.linears[DeltaRule::kGate], x);
    for (size_t i = 0; i < out.size(); ++i) out[i] *= gates[i] * sigmoid(gates[i]);
    return project(block.linears[DeltaRule::kOutput], out);
  }

  Vector normalize(Vector x, const Norm& norm) const {
    for (size_t first = 0; norm.gains && first < x.size(); first += norm.size) {
      Real squares = 0;
      for (int i = 0; i < norm.size; ++i) squares += x[first + i] * x[first + i];
      for (int i = 0; i < norm.size; ++i)
        x[first + i] *= norm.gains[i] / std::sqrt(squares / norm.size + decoder_.epsilon);
    }
    return x;
  }

  Vector multiply(const Matrix& matrix, Vector x) const {
    if (matrix.input_scales) x = turn(x, matrix.input_scales);
    if constexpr (kRounds) {
      const std::vector<Group> groups = to_groups(x.data(), x.size());
      for (size_t i = 0; matrix.scales && i < x.size(); ++i)
        x[i] = groups[i / 32].scale * groups[i / 32].codes[i % 32];
    }
    const Floats& values = weights_.at(matrix.data);
    Vector y(matrix.rows);
    for (int64_t row = 0; row < matrix.rows; ++row) {
      for (size_t i = 0; i < x.size(); ++i) y[row] += values[row * (values.size() / matrix.rows) + i] * x[i];
    }
    return y;
  }

  Vector project(const Linear& linear, const Vector& x) const {
    if (!linear.weight.rows) return {};
    Vector y = multiply(linear.weight, x);
    const Vector update = linear.a.data ? multiply(linear.b, multiply(linear.a, x)) : Vector(y.size());
    for (size_t i = 0; i < y.size(); ++i) {
      y[i] = (linear.gain ? linear.gain[i] : 1) * (y[i] + linear.scale * update[i]) +
             (linear.bias ? linear.bias[i] : 0);
    }
    return y;
  }

  Vector run_dense(const Dense& block, const Vector& x) const {
    Vector gate = project(block.linears[Dense::kGate], x);
    const Vector up = project(block.linears[Dense::kUp], x);
    for (size_t i = 0; i < gate.size(); ++i) gate[i] = activate(block.activation, gate[i]) * up[i];
    Vector y = project(block.linears[Dense::kDown], gate);
    for (Real own : project(block.linears[Dense::kOutputGate], x)) {
      for (Real& value : y) value *= sigmoid(own);
    }
    return y;
  }

  Vector run_experts(const Experts& block, const Vector& x) const {
    Vector shares = project(block.router, normalize(x, block.router_norm)), merits, out(x.size());
    for (Real& share : shares) {
      share = block.sigmoid ? sigmoid(share) : std::exp(share);
      merits.push_back(share + (block.choice_bias ? block.choice_bias[merits.size()] : 0));
    }
    Real total = block.sigmoid ? 1e-6 : 0;
    for (size_t expert = 0; expert < shares.size(); ++expert) {
      const auto is_better = [&](Real merit) { return merit > merits[expert]; };
      const bool chosen = std::count_if(merits.begin(), merits.end(), is_better) < block.chosen;
      if (chosen || !block.renormalize) total += shares[expert];
      const Real weight = shares[expert] * (block.scales ? block.scales[expert] : 1);
      if (chosen) add(out, weight, run_dense(block.experts[expert], normalize(x, block.input_norm)));
    }
    for (Real& value : out) value /= total;
    return out;
  }

  // One head of `all`, turned.
  static Vector turned(const Attention& block, const Vector& all, int head, float position) {
    const Rope& rope = block.rope;
    Vector x(all.begin() + head * block.head_dim, all.begin() + (head + 1) * block.head_dim);
    for (int i = 0; i < rope.pairs; ++i) {
      const Real angle = position * rope.frequencies[i], a = x[i], b = x[rope.pairs + i];
      x[i] = rope.amplitude * (a * std::cos(angle) - b * std::sin(angle));
      x[rope.pairs + i] = rope.amplitude * (b * std::cos(angle) + a * std::sin(angle));
    }
    return x;
  }

  Vector attend(const Attention& block, int depth, int index, Vector& cached, const Vector& x) const {
    const State& cache = segment_.states[depth];
    const int size = block.head_dim;
    const int64_t position = segment_.position + index, own = position - cache.start;
    const auto entry = [&](int half, int kv_head, int64_t slot) {
      return &cached[((half * block.kv_heads + kv_head) * cache.capacity + slot) * size];
    };
    const auto stored = [&](Real value) { return kRounds ? round_to(cache.format, value) : value; };
    Vector queries, gates = project(block.linears[Attention::kGate], x);
    const Vector both = project(block.linears[Attention::kQuery], x),
                 plain_keys = project(block.linears[Attention::kKey], x);
    for (size_t i = 0; i < both.size(); ++i)
      (block.has_channel_gates() && i / size % 2 ? gates : queries).push_back(both[i]);
    queries = normalize(queries, block.query_norm);
    const Vector keys = normalize(plain_keys, block.key_norm),
                 values =
                     normalize(block.rows(Attention::kValue) ? project(block.linears[Attention::kValue], x)
                                                             : plain_keys,
                               block.value_norm);
    for (int head = 0; head < block.kv_heads && !block.borrows(); ++head) {
      const Vector key = turned(block, keys, head, position);
      std::transform(key.begin(), key.end(), entry(0, head, own), stored);
      std::transform(&values[head * size], &values[head * size] + size, entry(1, head, own), stored);
    }

    Vector out(queries.size());
    const Real scale = block.scale * (1 + block.growth * std::log(Real(1 + position / block.growth_period)));
    for (int head = 0; head < block.heads(); ++head) {
      const Vector recent = turned(block, queries, head, position),
                   capped = turned(block, queries, head, std::min(position, cache.kept + cache.window - 1));
      const int kv_head = head / (block.heads() / block.kv_heads);
      Real total = 0;
      for (int64_t slot = 0; slot <= own; ++slot) {
        const bool has_left = slot <= own - cache.window;
        if (has_left && slot >= cache.kept) continue;
        const Vector& query = has_left ? capped : recent;
        const Real *key = entry(0, kv_head, slot), *value = entry(1, kv_head, slot);
        Real score = 0;
        for (int i = 0; i < size; ++i) score += query[i] * key[i];
        const Real weight = std::exp(apply_softcap(score * scale, block.softcap));
        for (int i = 0; i < size; ++i) out[head * size + i] += weight * value[i];
        total += weight;
      }
      for (int i = 0; i < size; ++i) out[head * size + i] /= total;
    }
    for (size_t i = 0; !gates.empty() && i < out.size(); ++i)
      out[i] *= sigmoid(gates[i * gates.size() / out.size()]);
    return project(block.linears[Attention::kOutput], out);
  }

  const Segment& segment_;
  const Decoder& decoder_;
  const std::map<const void*, Floats>& weights_;
};

}  // namespace tlu::test
