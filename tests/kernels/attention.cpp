// Attention over one range of cache slots.
#include <algorithm>
#include <cmath>
#include <cstring>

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

constexpr Format kCacheFormats[] = {Format::kFloat32, Format::kFloat16, Format::kBFloat16, Format::kInt8};

float int8_scale(const uint8_t* entry, int size) {
  return decode(Format::kBFloat16, entry[size] | entry[size + 1] << 8);
}

// Heads as a kernel reads them, and their values.
struct Heads {
  std::vector<uint8_t> bytes;
  Floats values;
};

// Entries with every code and various scales, `stride` bytes apart. No value exceeds `peak`.
Heads random_int8(int64_t count, int size, int64_t stride, float peak) {
  Heads heads{std::vector<uint8_t>(count * stride), {}};
  for (int64_t i = 0; i < count; ++i) {
    uint8_t* entry = &heads.bytes[i * stride];
    const float scale = peak / 127 * (0.7f + random_floats(1, 0.3f)[0]);
    std::memcpy(entry + size, reinterpret_cast<const char*>(&scale) + 2, 2);
    for (int channel = 0; channel < size; ++channel) {
      entry[channel] = 128 + std::lround(random_floats(1, 127.4f)[0]);
      heads.values.push_back(int8_scale(entry, size) * (entry[channel] - 128));
    }
  }
  return heads;
}

Heads random_heads(Format format, int64_t count, int size, float peak = 1) {
  if (format == Format::kInt8) return random_int8(count, size, size + 2, peak);
  const Stored stored = Stored::random(format, count, size, peak);
  return {stored.bytes, stored.values()};
}

// Adds one row's normalised output, and the logarithm of its softmax's denominator.
void attend_row(const Case& c, int row, const float* query, const Floats& keys, const Floats& values,
                bool rounds_weights, Expected& expected) {
  const int64_t own = c.first_slot + row / c.heads;
  std::vector<double> sums(c.head_dim);
  double total = 0, bulk = 0, heaviest = 0, count = 0;
  for (int64_t slot = std::max(c.begin, own + 1 - c.window); slot < std::min(c.end, own + 1); ++slot) {
    double score = 0, magnitude = 0;
    for (int i = 0; i < c.head_dim; ++i) {
      score += double{query[i]} * keys[slot * c.head_dim + i];
      magnitude += std::abs(query[i] * keys[slot * c.head_dim + i]);
    }
    const double weight = std::exp(c.softcap > 0 ? c.softcap * std::tanh(score / c.softcap) : score);
    for (int i = 0; i < c.head_dim; ++i) sums[i] += weight * values[slot * c.head_dim + i];
    total += weight;
    heaviest = std::max(heaviest, weight);
    count += 1;
    bulk = std::max(bulk, magnitude);
  }
  // A score's error is its weight's relative error, and no value is larger than 1.
  const double tolerance =
      2 * kRounding * ((c.head_dim + 2) * bulk + 16 * (1 + c.softcap) + (c.end - c.begin));
  // A rounded weight is off by up to half a step of 255, and its exponential by 1e-4.
  const double roughness = rounds_weights ? 1.1e-4 : 0;
  const double steps = rounds_weights && total > 0 ? count * heaviest / 510 / total : 0;
  for (double sum : sums) expected.add(total > 0 ? sum / total : 0, tolerance + 2 * roughness + steps);
  expected.add(std::log(total), tolerance + roughness);
}

void check_attention(Format format, const Case& c) {
  const int rows = c.tokens * c.heads;
  const bool is_int8 = format == Format::kInt8;
  const Heads queries = is_int8 ? random_int8(rows, c.head_dim, 4 * c.head_dim, c.peak)
                                : random_heads(Format::kFloat32, rows, c.head_dim, c.peak);
  const Heads keys = random_heads(format, c.end, c.head_dim),
              values = random_heads(format, c.end, c.head_dim);
  Expected expected;
  for (int row = 0; row < rows; ++row) {
    attend_row(c, row, &queries.values[row * c.head_dim], keys.values, values.values, is_int8, expected);
  }
  const std::string what = text(format, "tokens", c.tokens, "heads", c.heads, "of", c.head_dim, "slot",
                                c.first_slot, "window", c.window, "range", c.begin, c.end);
  compare(what, expected, [&](const Kernels& kernels) {
    Floats out(rows * c.head_dim, NAN), peaks(rows, NAN), totals(rows, NAN), found;
    Scratch<float> scores, panel;
    kernels.attend({reinterpret_cast<const float*>(queries.bytes.data()), c.tokens, c.heads, c.head_dim,
                    keys.bytes.data(), values.bytes.data(), format, c.first_slot, c.window, c.begin, c.end,
                    c.softcap, out.data(), peaks.data(), totals.data(), scores.reserve(rows * kKeyBlock),
                    panel.reserve(kPanelFloats)});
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
  for (Format format : kCacheFormats) {
    for (int heads = 1; heads <= 2 * kFewTokens; ++heads) check_attention(format, {1, heads, 70, 37});
    for (int head_dim : {1, 2, 7, 16, 20, 33, 64, 96, 128, kPanelDepth + 10}) {
      for (int tokens : {1, 5}) check_attention(format, {tokens, 3, head_dim, 21});
    }
    for (int slot : {0, 1, 15, 16, kKeyBlock - 2, kKeyBlock - 1, kKeyBlock, 2 * kKeyBlock + 5}) {
      for (int tokens : {1, 2, 11}) check_attention(format, {tokens, 2, 20, slot});
    }
    check_attention(format, {kMaxHeads / 4, 4, 6, kKeyBlock - 20});
  }
}

TEST(attention_with_windows_caps_and_large_scores) {
  for (Format format : kCacheFormats) {
    for (int tokens : {1, 3, 13}) {
      for (int window : {1, 2, 17, kKeyBlock + 3})
        check_attention(format, {tokens, 2, 12, 2 * kKeyBlock, window});
      check_attention(format, {tokens, 2, 12, 2 * kKeyBlock, 1000, 3, 4});
      check_attention(format, {tokens, 2, 12, 2 * kKeyBlock, 1000, 0, 50});
    }
  }
}

TEST(attention_over_ranges_that_some_tokens_do_not_see) {
  for (Format format : kCacheFormats) {
    check_attention(format, {4, 3, 12, 300, 1000, 0, 1, 7, 150});
    check_attention(format, {4, 3, 12, 300, 1000, 0, 1, 302, 304});
    check_attention(format, {4, 3, 12, 300, 50, 0, 1, 251, 253});
  }
}

TEST(the_largest_heads_of_an_int8_cache) {
  check_attention(Format::kInt8, {2, 1, kMaxInt8HeadDim, 70, 1000, 0, 0.1f});
}

TEST(int8_entries_are_the_nearest_to_a_hadamard_transform) {
  for (int size : {1, 2, 6, 8, 20, 48, 64, 80, 96, 256}) {
    for (float peak : {0.0f, 1e-6f, 3.0f, 1e9f}) {
      const Floats x = random_floats(size, peak);
      const int span = size & -size;
      std::vector<double> spread(size);
      double largest = 0;
      for (int i = 0; i < size; ++i) {
        for (int j = 0; j < span; ++j)
          spread[i] += (__builtin_parity(i & j) ? -1 : 1) * x[i / span * span + j] / std::sqrt(span);
        largest = std::max(largest, std::abs(spread[i]));
      }
      Expected transformed, rounded;
      for (double value : spread) {
        transformed.add(value, 16 * kRounding * largest);
        rounded.add(value, 1.005 * largest / 254);
      }
      compare(text("transform of", size, "up to", peak), transformed, [&](const Kernels& kernels) {
        Floats head = x;
        kernels.hadamard_head(head.data(), size);
        return head;
      });
      compare(text("entry of", size, "up to", peak), rounded, [&](const Kernels& kernels) {
        Floats head = x;
        std::vector<uint8_t> entry(size + 2);
        kernels.encode_entry(head.data(), size, entry.data());
        for (int i = 0; i < size; ++i) head[i] = int8_scale(entry.data(), size) * (entry[i] - 128);
        return head;
      });
    }
  }
}

}  // namespace
}  // namespace tlu::test
