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

  // The token at `index` of the segment. `cache` holds the values of the layer's cache, and gains an entry.
  Vector run_layer(int depth, int index, Vector& cache, Vector hidden) const {
    for (const Residual* residual : {&decoder_.layers[depth].mixer, &decoder_.layers[depth].feed_forward}) {
      Vector x = normalize(hidden, residual->before);
      if (auto* block = std::get_if<Attention>(&residual->block)) x = attend(*block, depth, index, cache, x);
      if (auto* block = std::get_if<Dense>(&residual->block)) x = run_dense(*block, x);
      if (auto* block = std::get_if<Experts>(&residual->block)) x = run_experts(*block, x);
      x = normalize(x, residual->after);
      for (size_t i = 0; i < hidden.size(); ++i) hidden[i] += residual->scale * x[i];
    }
    return hidden;
  }

  Vector run_head(const Vector& hidden) const {
    Vector logits = project(decoder_.head, normalize(hidden, decoder_.norm));
    for (Real& logit : logits) logit = soften(logit * decoder_.logit_scale, decoder_.logit_softcap);
    return logits;
  }

 private:
  static constexpr bool kRounds = sizeof(Real) == sizeof(float);

  static Real soften(Real x, Real cap) { return cap > 0 ? cap * std::tanh(x / cap) : x; }

  static Real activate(Activation activation, Real x) {
    if (activation == Activation::kSilu) return x / (1 + std::exp(-x));
    return x * (1 + std::tanh(Real(std::sqrt(2 / M_PI)) * (x + Real(0.044715) * x * x * x))) / 2;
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

  Vector run_dense(const Dense& block, const Vector& x) const {
    Vector gate = project(block.linears[Dense::kGate], x);
    const Vector up = project(block.linears[Dense::kUp], x);
    for (size_t i = 0; i < gate.size(); ++i) gate[i] = activate(block.activation, gate[i]) * up[i];
    return project(block.linears[Dense::kDown], gate);
  }

  Vector run_experts(const Experts& block, const Vector& x) const {
    const Vector scores = project(block.router, x);
    Vector out(x.size());
    Real total = 0;
    for (size_t expert = 0; expert < scores.size(); ++expert) {
      const auto is_better = [&](Real score) { return score > scores[expert]; };
      const bool chosen = std::count_if(scores.begin(), scores.end(), is_better) < block.chosen;
      if (chosen || !block.renormalize) total += std::exp(scores[expert]);
      const Vector y = chosen ? run_dense(block.experts[expert], x) : Vector(x.size());
      for (size_t i = 0; i < y.size(); ++i) out[i] += std::exp(scores[expert]) * y[i];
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
    const Cache& cache = segment_.caches[depth];
    const int size = block.head_dim;
    const int64_t position = segment_.position + index, own = position - cache.start;
    const auto entry = [&](int half, int kv_head, int64_t slot) {
      return &cached[((half * block.kv_heads() + kv_head) * cache.capacity + slot) * size];
    };
    const auto stored = [&](Real value) { return kRounds ? round_to(cache.format, value) : value; };
    const Vector queries = normalize(project(block.linears[Attention::kQuery], x), block.query_norm),
                 keys = normalize(project(block.linears[Attention::kKey], x), block.key_norm),
                 values = project(block.linears[Attention::kValue], x);
    for (int head = 0; head < block.kv_heads(); ++head) {
      const Vector key = turned(block, keys, head, position);
      std::transform(key.begin(), key.end(), entry(0, head, own), stored);
      std::transform(&values[head * size], &values[head * size] + size, entry(1, head, own), stored);
    }

    Vector out(queries.size());
    const Real scale = block.scale * (1 + block.growth * std::log(Real(1 + position / block.growth_period)));
    for (int head = 0; head < block.heads(); ++head) {
      const Vector query = turned(block, queries, head, position);
      const int kv_head = head / (block.heads() / block.kv_heads());
      Real total = 0;
      for (int64_t slot = std::max<int64_t>(0, own + 1 - cache.window); slot <= own; ++slot) {
        const Real *key = entry(0, kv_head, slot), *value = entry(1, kv_head, slot);
        Real score = 0;
        for (int i = 0; i < size; ++i) score += query[i] * key[i];
        const Real weight = std::exp(soften(score * scale, block.softcap));
        for (int i = 0; i < size; ++i) out[head * size + i] += weight * value[i];
        total += weight;
      }
      for (int i = 0; i < size; ++i) out[head * size + i] /= total;
    }
    return project(block.linears[Attention::kOutput], out);
  }

  const Segment& segment_;
  const Decoder& decoder_;
  const std::map<const void*, Floats>& weights_;
};

}  // namespace tlu::test
