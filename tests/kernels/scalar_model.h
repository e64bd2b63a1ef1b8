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
  ScalarModel(const Architecture& model, const std::map<const void*, Floats>& weights)
      : model_(model), weights_(weights) {}

  // The token at `index` of the segment. `cache` holds the values of the segment's cache, and gains an entry.
  Vector run_layer(const Segment& segment, int depth, int index, Vector& cache, Vector hidden) const {
    const Layer& layer = segment.layers[depth];
    const auto add = [&](Projection projection, const Vector& x, Norm norm) {
      const Vector update = normalize(project(layer.linears[projection], x), layer.norms[norm]);
      for (size_t i = 0; i < hidden.size(); ++i) hidden[i] += update[i];
    };
    add(kOutput, attend(segment, depth, index, cache, normalize(hidden, layer.norms[kBeforeAttention])),
        kAfterAttention);
    const Vector x = normalize(hidden, layer.norms[kBeforeMlp]), up = project(layer.linears[kUp], x);
    Vector gate = project(layer.linears[kGate], x);
    for (size_t i = 0; i < gate.size(); ++i) gate[i] = activate(gate[i]) * up[i];
    add(kDown, gate, kAfterMlp);
    return hidden;
  }

  Vector run_head(const Head& head, const Vector& hidden) const {
    Vector logits = project(head.linear, normalize(hidden, head.norm));
    for (Real& logit : logits) logit = soften(logit, model_.logit_softcap);
    return logits;
  }

 private:
  static constexpr bool kRounds = sizeof(Real) == sizeof(float);

  static Real soften(Real x, Real cap) { return cap > 0 ? cap * std::tanh(x / cap) : x; }

  Real activate(Real x) const {
    if (model_.activation == Activation::kSilu) return x / (1 + std::exp(-x));
    return x * (1 + std::tanh(Real(std::sqrt(2 / M_PI)) * (x + Real(0.044715) * x * x * x))) / 2;
  }

  Vector normalize(Vector x, const float* gain) const {
    Real squares = 0;
    for (Real value : x) squares += value * value;
    for (size_t i = 0; gain && i < x.size(); ++i)
      x[i] *= gain[i] / std::sqrt(squares / x.size() + model_.epsilon);
    return x;
  }

  Vector multiply(const Matrix& matrix, Vector x) const {
    if constexpr (kRounds) {
      const std::vector<Group> groups = to_groups(x.data(), x.size());
      for (size_t i = 0; matrix.scales && i < x.size(); ++i)
        x[i] = groups[i / 32].scale * groups[i / 32].codes[i % 32];
    }
    const Floats& values = weights_.at(matrix.data);
    Vector y(matrix.rows);
    for (int64_t row = 0; row < matrix.rows; ++row) {
      for (size_t i = 0; i < x.size(); ++i) y[row] += values[row * matrix.columns + i] * x[i];
    }
    return y;
  }

  Vector project(const Linear& linear, const Vector& x) const {
    Vector y = multiply(linear.weight, x);
    const Vector update = linear.a.data ? multiply(linear.b, multiply(linear.a, x)) : Vector(y.size());
    for (size_t i = 0; i < y.size(); ++i) {
      y[i] = (linear.gain ? linear.gain[i] : 1) * (y[i] + linear.scale * update[i]) +
             (linear.bias ? linear.bias[i] : 0);
    }
    return y;
  }

  // One head of `all`, normalised and turned.
  Vector place(const Vector& all, int head, const float* gain, const Rope& rope, float position) const {
    const auto first = all.begin() + head * model_.head_dim;
    Vector x = normalize({first, first + model_.head_dim}, gain);
    for (int i = 0; i < rope.pairs; ++i) {
      const Real angle = position * rope.frequencies[i], a = x[i], b = x[rope.pairs + i];
      x[i] = rope.amplitude * (a * std::cos(angle) - b * std::sin(angle));
      x[rope.pairs + i] = rope.amplitude * (b * std::cos(angle) + a * std::sin(angle));
    }
    return x;
  }

  Vector attend(const Segment& segment, int depth, int index, Vector& cache, const Vector& x) const {
    const Layer& layer = segment.layers[depth];
    const int size = model_.head_dim;
    const int64_t own = segment.slot + index, position = segment.position + index;
    const auto entry = [&](int half, int kv_head, int64_t slot) {
      const int64_t head = (half * segment.cache.layers + depth) * model_.kv_heads + kv_head;
      return &cache[(head * segment.cache.capacity + slot) * size];
    };
    const auto stored = [&](Real value) { return kRounds ? round_to(segment.cache.format, value) : value; };
    const Vector queries = project(layer.linears[kQuery], x), keys = project(layer.linears[kKey], x),
                 values = project(layer.linears[kValue], x);
    for (int head = 0; head < model_.kv_heads; ++head) {
      const Vector key = place(keys, head, layer.norms[kKeyNorm], layer.rope, position);
      std::transform(key.begin(), key.end(), entry(0, head, own), stored);
      std::transform(&values[head * size], &values[head * size] + size, entry(1, head, own), stored);
    }

    Vector out(queries.size());
    const int64_t first = std::max<int64_t>(0, own + 1 - std::min(layer.window, segment.window));
    for (int head = 0; head < model_.heads; ++head) {
      const Vector query = place(queries, head, layer.norms[kQueryNorm], layer.rope, position);
      const int kv_head = head / (model_.heads / model_.kv_heads);
      Real total = 0;
      for (int64_t slot = first; slot <= own; ++slot) {
        const Real *key = entry(0, kv_head, slot), *value = entry(1, kv_head, slot);
        Real score = 0;
        for (int i = 0; i < size; ++i) score += query[i] * key[i];
        const Real weight = std::exp(soften(score * model_.attention_scale, model_.attention_softcap));
        for (int i = 0; i < size; ++i) out[head * size + i] += weight * value[i];
        total += weight;
      }
      for (int i = 0; i < size; ++i) out[head * size + i] /= total;
    }
    return out;
  }

  const Architecture& model_;
  const std::map<const void*, Floats>& weights_;
};

}  // namespace tlu::test
