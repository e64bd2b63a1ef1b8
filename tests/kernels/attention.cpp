// Attention over one range of cache slots.
#include <algorithm>
#include <cmath>

#include "cpu/scratch.h"
#include "data.h"

namespace tlu::test {
namespace {

struct Case {
  int tokens, heads, head_dim;
  int64_t first_slot, window = 1 << 20;
  float softcap = 0, peak = 1;  // `peak` bounds the queries.
  int64_t begin = 0, end = first_slot + tokens;
};

// Adds one row's normalised output, and the logarithm of its softmax's denominator.
void attend_row(const Case& c, int row, const float* query, const Floats& keys, const Floats& values,
                Expected& expected) {
  const int64_t own = c.first_slot + row / c.heads;
  std::vector<double> sums(c.head_dim);
  double total = 0, bulk = 0;
  for (int64_t slot = std::max(c.begin, own + 1 - c.window); slot < std::min(c.end, own + 1); ++slot) {
    double score = 0, magnitude = 0;
    for (int i = 0; i < c.head_dim; ++i) {
      score += double{query[i]} * keys[slot * c.head_dim + i];
      magnitude += std::abs(query[i] * keys[slot * c.head_dim + i]);
    }
    const double weight = std::exp(c.softcap > 0 ? c.softcap * std::tanh(score / c.softcap) : score);
    for (int i = 0; i < c.head_dim; ++i) sums[i] += weight * values[slot * c.head_dim + i];
    total += weight;
    bulk = std::max(bulk, magnitude);
  }
  // A score's error is its weight's relative error, and no value is larger than 1.
  const double tolerance =
      2 * kRounding * ((c.head_dim + 2) * bulk + 16 * (1 + c.softcap) + (c.end - c.begin));
  for (double sum : sums) expected.add(total > 0 ? sum / total : 0, tolerance);
  expected.add(std::log(total), tolerance);
}

void check_attention(Format format, const Case& c) {
  const int rows = c.tokens * c.heads;
  const Floats queries = random_floats(rows * c.head_dim, c.peak);
  const Stored keys = Stored::random(format, c.end, c.head_dim),
               values = Stored::random(format, c.end, c.head_dim);
  const Floats wide_keys = keys.values(), wide_values = values.values();
  Expected expected;
  for (int row = 0; row < rows; ++row) {
    attend_row(c, row, &queries[row * c.head_dim], wide_keys, wide_values, expected);
  }
  const std::string what = text(format, "tokens", c.tokens, "heads", c.heads, "of", c.head_dim, "slot",
                                c.first_slot, "window", c.window, "range", c.begin, c.end);
  compare(what, expected, [&](const Kernels& kernels) {
    Floats out(rows * c.head_dim, NAN), peaks(rows, NAN), totals(rows, NAN), found;
    Scratch<float> scores, panel;
    kernels.attend({queries.data(), c.tokens, c.heads, c.head_dim, keys.bytes.data(), values.bytes.data(),
                    format, c.first_slot, c.window, c.begin, c.end, c.softcap, out.data(), peaks.data(),
                    totals.data(), scores.reserve(rows * kKeyBlock), panel.reserve(kPanelFloats)});
    for (int row = 0; row < rows; ++row) {
      for (int i = 0; i < c.head_dim; ++i) {
        found.push_back(out[row * c.head_dim + i] / (totals[row] > 0 ? totals[row] : 1));
      }
      found.push_back(peaks[row] + std::log(totals[row]));
    }
    return found;
  });
}

TEST(attention_of_every_shape) {
  for (Format format : kFloatFormats) {
    for (int heads = 1; heads <= 2 * kFewTokens; ++heads) check_attention(format, {1, heads, 70, 37});
    for (int head_dim : {1, 2, 7, 16, 20, 33, 64, 128, kPanelDepth + 10}) {
      for (int tokens : {1, 5}) check_attention(format, {tokens, 3, head_dim, 21});
    }
    for (int slot : {0, 1, 15, 16, kKeyBlock - 2, kKeyBlock - 1, kKeyBlock, 2 * kKeyBlock + 5}) {
      for (int tokens : {1, 2, 11}) check_attention(format, {tokens, 2, 20, slot});
    }
    check_attention(format, {kMaxHeads / 4, 4, 6, kKeyBlock - 20});
  }
}

TEST(attention_with_windows_caps_and_large_scores) {
  for (Format format : kFloatFormats) {
    for (int tokens : {1, 3, 13}) {
      for (int window : {1, 2, 17, kKeyBlock + 3})
        check_attention(format, {tokens, 2, 12, 2 * kKeyBlock, window});
      check_attention(format, {tokens, 2, 12, 2 * kKeyBlock, 1000, 3, 4});
      check_attention(format, {tokens, 2, 12, 2 * kKeyBlock, 1000, 0, 50});
    }
  }
}

TEST(attention_over_ranges_that_some_tokens_do_not_see) {
  for (Format format : kFloatFormats) {
    check_attention(format, {4, 3, 12, 300, 1000, 0, 1, 7, 150});
    check_attention(format, {4, 3, 12, 300, 1000, 0, 1, 302, 304});
    check_attention(format, {4, 3, 12, 300, 50, 0, 1, 251, 253});
  }
}

}  // namespace
}  // namespace tlu::test
