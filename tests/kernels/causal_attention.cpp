// A whole sequence's attention, and its gradients.
#include "cpu/causal_attention.h"

#include <algorithm>
#include <cmath>

#include "data.h"

namespace tlu::test {
namespace {

constexpr int kKvHeads = 2, kParts = 3;

struct Case {
  int tokens, heads, head_dim, window = 1 << 20;
  float softcap = 0;
};

// The outputs, and then the gradients of the queries, the keys and the values.
Expected differentiate(const Case& c, const Floats& queries, const Floats& keys, const Floats& values,
                       const Floats& out_gradients) {
  Expected expected;
  expected.values.resize(2 * queries.size() + 2 * keys.size());
  expected.tolerances.resize(expected.values.size(), 1e-4);
  double *out = expected.values.data(), *query_gradients = out + queries.size();
  double *key_gradients = query_gradients + queries.size(), *value_gradients = key_gradients + keys.size();
  const int size = c.head_dim;
  for (int row = 0; row < kKvHeads * c.tokens * c.heads; ++row) {
    const int last = row / c.heads, first = last - std::min(last % c.tokens, c.window - 1);
    std::vector<double> scores, slopes;
    double total = 0, mean = 0;
    for (int key = first; key <= last; ++key) {
      double score = 0, slope = 0;
      for (int i = 0; i < size; ++i) {
        score += double{queries[row * size + i]} * keys[key * size + i];
        slope += double{out_gradients[row * size + i]} * values[key * size + i];
      }
      scores.push_back(c.softcap > 0 ? c.softcap * std::tanh(score / c.softcap) : score);
      slopes.push_back(slope);
      total += std::exp(scores.back()), mean += std::exp(scores.back()) * slope;
    }
    for (int key = first; key <= last; ++key) {
      const double score = scores[key - first], weight = std::exp(score) / total;
      const double uncapped = c.softcap > 0 ? 1 - std::pow(score / c.softcap, 2) : 1;
      const double gradient = weight * (slopes[key - first] - mean / total) * uncapped;
      for (int i = 0; i < size; ++i) {
        out[row * size + i] += weight * values[key * size + i];
        query_gradients[row * size + i] += gradient * keys[key * size + i];
        key_gradients[key * size + i] += gradient * queries[row * size + i];
        value_gradients[key * size + i] += weight * out_gradients[row * size + i];
      }
    }
  }
  return expected;
}

void check(const Case& c) {
  const int64_t entries = kKvHeads * c.tokens * c.head_dim, size = entries * c.heads;
  const Floats queries = random_floats(size, 4 / std::sqrt(c.head_dim)), out_gradients = random_floats(size);
  const Floats keys = random_floats(entries), values = random_floats(entries);
  compare(text("tokens", c.tokens, "heads", c.heads, "of", c.head_dim, "window", c.window),
          differentiate(c, queries, keys, values, out_gradients), [&](const Kernels& kernels) {
            Floats out(size, NAN), log_totals(size / c.head_dim, NAN), query_gradients(size, NAN);
            Floats key_parts(kParts * entries, NAN), value_parts(kParts * entries, NAN);
            const CausalAttention attention{queries.data(), keys.data(), values.data(),    kKvHeads,
                                            c.tokens,       c.heads,     c.head_dim,       c.window,
                                            c.softcap,      out.data(),  log_totals.data()};
            attend_causally({kernels, 2}, attention);
            attend_causally_backward(
                {kernels, 2}, attention,
                {out_gradients.data(), query_gradients.data(), key_parts.data(), value_parts.data(), kParts});
            out.insert(out.end(), query_gradients.begin(), query_gradients.end());
            for (const Floats& parts : {key_parts, value_parts}) {
              for (int64_t i = 0; i < entries; ++i)
                out.push_back(parts[i] + parts[entries + i] + parts[2 * entries + i]);
            }
            return out;
          });
}

TEST(causal_attention_and_its_gradients) {
  for (int head_dim : {1, 20, 64, 1024}) check({5, 3, head_dim});
  for (int tokens : {1, 22, kKeyBlock + 7}) check({tokens, 3, 7});
  check({3, 150, 6});
  for (int window : {1, 17, kKeyBlock + 3}) check({kKeyBlock + 40, 1, 12, window});
  check({40, 2, 12, 30, 1.5});
}

}  // namespace
}  // namespace tlu::test
