// Matrix products, and the quantisers that feed them.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "cpu/product.h"
#include "cpu/scratch.h"
#include "data.h"

namespace tlu::test {
namespace {

// Multiplies the last strip of `matrix`. The floats between the rows of the output must stay as they are.
void check_product(const Stored& matrix, const Floats& x, int tokens, bool add) {
  const int64_t columns = matrix.columns, first_row = (matrix.rows - 1) / kStripRows * kStripRows;
  const int rows = matrix.rows - first_row;
  const int64_t x_stride = columns + 1, out_stride = rows + 2;
  const Floats weights = matrix.values(), before = random_floats((tokens - 1) * out_stride + rows);
  Floats rounded;  // Every quantiser gives these the same codes.
  Expected expected;
  for (int token = 0; token < tokens; ++token) {
    const std::vector<Group> groups = to_groups(&x[token * x_stride], columns);
    for (const Group& group : groups) {
      for (int code : group.codes) rounded.push_back(group.scale * code);
    }
    for (int row = 0; row < rows; ++row) {
      double sum = add ? before[token * out_stride + row] : 0, bulk = std::abs(sum);
      for (int64_t i = 0; i < columns; ++i) {
        const double input = is_quantized(matrix.storage)
                                 ? double{groups[i / 32].scale} * groups[i / 32].codes[i % 32]
                                 : x[token * x_stride + i];
        const double term = input * weights[(first_row + row) * columns + i];
        sum += term;
        bulk += matrix.storage.layout.offsets ? std::abs(input) * matrix.bulk_at(first_row + row, i)
                                              : std::abs(term);
      }
      expected.add(sum, (columns + 4) * kRounding * bulk);
    }
    for (int gap = rows; gap < out_stride && token + 1 < tokens; ++gap) {
      expected.add(before[token * out_stride + gap]);
    }
  }
  compare(text(matrix.storage, matrix.rows, "x", columns, "tokens", tokens, "add", add), expected,
          [&](const Kernels& kernels) {
            Floats out = before;
            Scratch<float> panel;
            std::vector<Group> groups(rounded.size() / 32);
            kernels.quantize_activations(rounded.data(), nullptr, rounded.size(), groups.data());
            kernels.multiply({matrix.view(), first_row, rows, tokens, x.data(), x_stride, groups.data(),
                              out.data(), out_stride, add, panel.reserve(kPanelFloats)});
            return out;
          });
}

void check_random_product(Storage format, int64_t rows, int64_t columns, int tokens) {
  const bool add = (rows + columns + tokens) % 3 == 0;
  check_product(Stored::random(format, rows, columns), random_floats(tokens * (columns + 1) - 1), tokens,
                add);
}

TEST(products_of_every_tile_size) {
  for (Storage format : kFormats) {
    for (int tokens = 1; tokens <= 2 * kFewTokens + 3; ++tokens) {
      for (int rows : {kStripRows - 3, kStripRows}) check_random_product(format, rows, 67, tokens);
    }
  }
}

TEST(products_of_every_height) {
  for (Storage format : kFormats) {
    for (int rows = 1; rows <= kStripRows; ++rows) {
      for (int tokens : {1, 2 + rows % (kFewTokens - 1), kFewTokens + 1}) {
        check_random_product(format, rows + tokens % 2 * kStripRows, 35, tokens);
      }
    }
  }
}

TEST(products_of_every_width) {
  std::vector<int> widths = {kPanelDepth - 1, kPanelDepth, kPanelDepth + 1, 2 * kPanelDepth + 45};
  for (int columns = 1; columns <= 65; ++columns) widths.push_back(columns);
  for (Storage format : kFormats) {
    for (int columns : widths) {
      for (int tokens : {1, 3, kFewTokens + 1}) check_random_product(format, 19, columns, tokens);
    }
  }
}

TEST(products_in_every_layout) {
  for (Storage format : kLayouts) {
    for (int tokens = 1; tokens <= 7; ++tokens) check_random_product(format, 2 * kStripRows, 77, tokens);
    for (int columns : {1, 31, 512, 2304}) check_random_product(format, 19, columns, 2);
    check_random_product(format, kStripRows, 2304, 1);
    for (int tokens : {kFewTokens + 1, kFewTokens + 4}) {
      for (int columns : {77, 2304}) {
        check_product(Stored::random(format, 51, columns), random_floats(tokens * (columns + 1) - 1), tokens,
                      tokens > kFewTokens + 1);
      }
    }
  }
}

// A quantised matrix is rounded again, to 8 bits, and so is the gradient.
void check_backward(const Stored& matrix, int tokens) {
  const Floats weights = matrix.values(), gradient = random_floats(tokens * matrix.rows);
  double peak = 0;
  for (float weight : weights) peak = std::max<double>(peak, std::abs(weight));
  const double error =
      peak * (is_quantized(matrix.storage) ? 0.015 * std::sqrt(matrix.rows) : matrix.rows * 1e-6);
  Expected expected;
  for (int token = 0; token < tokens; ++token) {
    for (int64_t column = 0; column < matrix.columns; ++column) {
      double sum = 0;
      for (int64_t row = 0; row < matrix.rows; ++row)
        sum += double{gradient[token * matrix.rows + row]} * weights[row * matrix.columns + column];
      expected.add(sum, error);
    }
  }
  compare(text(matrix.storage, matrix.rows, "x", matrix.columns, "tokens", tokens), expected,
          [&](const Kernels& kernels) {
            Floats out(tokens * matrix.columns, NAN);
            project_backward({kernels, 2}, matrix.view(), gradient.data(), tokens, out.data());
            return out;
          });
}

TEST(backward_products_in_every_layout) {
  std::vector<Storage> formats(std::begin(kFormats), std::end(kFormats));
  formats.insert(formats.end(), std::begin(kLayouts), std::end(kLayouts));
  for (Storage format : formats) {
    check_backward(Stored::random(format, 1, 1), 1);
    check_backward(Stored::random(format, 45, 77), 3);
    check_backward(Stored::random(format, 1061, 33), kFewTokens + 3);
    check_backward(Stored::random(format, 16, 256), 260);
  }
}

TEST(a_token_has_the_same_bits_in_a_step_of_any_length) {
  constexpr int kTokens = kFewTokens + 7, kColumns = 2304, kGroups = kColumns / 32;
  std::vector<Storage> formats = {kInt8, kInt4};
  formats.insert(formats.end(), std::begin(kLayouts), std::end(kLayouts));
  for (Storage format : formats) {
    const Stored matrix = Stored::random(format, kStripRows, kColumns);
    const Floats x = random_floats(kTokens * kColumns);
    for (const Kernels* kernels : instruction_sets()) {
      std::vector<Group> groups(kTokens * kGroups);
      kernels->quantize_activations(x.data(), nullptr, x.size(), groups.data());
      const auto in_steps_of = [&](int size) {
        Floats out(kTokens * kStripRows);
        Scratch<float> panel;
        for (int first = 0; first < kTokens; first += size) {
          kernels->multiply({matrix.view(), 0, kStripRows, std::min(size, kTokens - first), nullptr, 0,
                             &groups[first * kGroups], &out[first * kStripRows], kStripRows, false,
                             panel.reserve(kPanelFloats)});
        }
        return out;
      };
      const Floats whole = in_steps_of(kTokens);
      for (int size : {1, 2, 8}) expect(in_steps_of(size) == whole, text(kernels->name, format, "by", size));
    }
  }
}

TEST(the_largest_codes_do_not_saturate) {
  std::vector<Storage> formats = {kInt8, kInt4};
  formats.insert(formats.end(), std::begin(kLayouts), std::end(kLayouts));
  for (Storage format : formats) {
    for (uint8_t byte : {0x00, 0xff}) {
      Stored matrix = Stored::random(format, kStripRows, 96);
      std::fill(matrix.bytes.begin(), matrix.bytes.end(), byte);
      for (int tokens : {1, kFewTokens + 1}) {
        for (float input : {-1.0f, 1.0f})
          check_product(matrix, Floats(tokens * 97 - 1, input), tokens, false);
      }
    }
  }
}

// As the values that the groups stand for, each followed by how far the group's sums are off.
TEST(activations_round_to_the_nearest_code) {
  for (int size = 1; size <= 100; ++size) {
    const Floats x = random_floats(size, size % 10 ? std::ldexp(1.0f, size - 50) : 0);
    const std::vector<Group> wanted = to_groups(x.data(), size);
    Expected expected;
    for (size_t i = 0; i < wanted.size() * 32; ++i) {
      const double step = wanted[i / 32].scale, value = i < x.size() ? x[i] : 0;
      const bool tie = step > 0 && std::abs(std::remainder(value / step, 1)) > 0.5 - 512 * kRounding;
      expected.add(step * wanted[i / 32].codes[i % 32], step * (tie + 512 * kRounding));
      expected.add(0);
    }
    compare(text("size", size), expected, [&](const Kernels& kernels) {
      std::vector<Group> groups(wanted.size());
      kernels.quantize_activations(x.data(), nullptr, size, groups.data());
      Floats found;
      for (const Group& group : groups) {
        const int first = std::accumulate(group.codes, group.codes + 16, 0);
        const int sum = std::accumulate(group.codes + 16, group.codes + 32, first);
        const float off = (group.sums[0] != group.scale * sum) + (group.sums[1] != group.scale * first) +
                          (group.sums[2] != group.scale * (sum - first));
        for (int code : group.codes) found.insert(found.end(), {group.scale * code, off});
      }
      return found;
    });
  }
}

TEST(activations_are_turned_before_they_are_rounded) {
  for (int size = 1; size <= 100; ++size) {
    const Floats x = random_floats(size), input_scales = random_floats(size, 3);
    const Floats turned = turn(x, input_scales.data());
    const std::vector<Group> wanted = to_groups(turned.data(), turned.size());
    Expected expected;
    for (size_t i = 0; i < turned.size(); ++i) expected.add(turned[i], 0.501 * wanted[i / 32].scale);
    compare(text("size", size), expected, [&](const Kernels& kernels) {
      std::vector<Group> groups(wanted.size());
      kernels.quantize_activations(x.data(), input_scales.data(), size, groups.data());
      Floats found;
      for (const Group& group : groups) {
        for (int code : group.codes) found.push_back(group.scale * code);
      }
      return found;
    });
  }
}

TEST(a_nan_activation_reaches_its_scale) {
  for (int place = 0; place < 32; ++place) {
    Floats x = random_floats(32);
    x[place] = NAN;
    compare(text("place", place), {{NAN}, {0}}, [&](const Kernels& kernels) {
      Group group;
      kernels.quantize_activations(x.data(), nullptr, 32, &group);
      return Floats{group.scale};
    });
  }
}

double miss(double weight, double scale, int bits) {
  const double offset = 1 << (bits - 1);
  return scale == 0 ? weight : weight - scale * std::clamp(std::round(weight / scale), -offset, offset - 1);
}

// The squared error of the scale that quant/quantizer.py's search finds for a group.
double searched_error(const Floats& group, int bits) {
  const double offset = 1 << (bits - 1);
  const double peak =
      *std::max_element(group.begin(), group.end(), [](float a, float b) { return a * a < b * b; });
  double least = peak == 0 ? 0 : INFINITY;
  for (int trial = -8; trial <= 4 && peak != 0; ++trial) {
    // Half of the trials put the peak between two codes, where float32's own rounding decides.
    const float inverse = 1 / float(peak) * -(float(offset) + (bits > 4 ? 0.5f : 0.2f) * trial);
    double along = 0, squares = 0, error = 0;
    for (double weight : group) {
      const double code = std::clamp<double>(std::nearbyint(float(weight) * inverse), -offset, offset - 1);
      along += code * weight;
      squares += code * code;
    }
    const double scale = round_to(Format::kFloat16, along / squares);
    for (double weight : group) error += std::pow(miss(weight, scale, bits), 2);
    least = std::min(least, error);
  }
  return least;
}

// A near tie may go either way, so this compares the whole matrix's squared error, padding included.
void check_quantizer(const Stored& source, Storage format) {
  const int bits = format.layout.bits;
  const int64_t blocks = (source.rows + 15) / 16, width = (source.columns + 31) / 32 * 32;
  const auto weight = [&](int64_t i) {
    return i / width < source.rows && i % width < source.columns ? source.at(i / width, i % width) : 0.0f;
  };
  double error = 0, energy = 0;
  Floats group(32);
  for (int64_t i = 0; i < blocks * 16 * width; ++i) {
    group[i % 32] = weight(i);
    energy += std::pow(weight(i), 2);
    if (i % 32 == 31) error += searched_error(group, bits);
  }
  // A scale that rounds to the next float16 instead moves each of its weights by 2^-10 of itself at most.
  const Expected expected{{error}, {0.01 * error + 0x1p-20 * energy}};
  compare(text(source.storage, "to", format, source.rows, "x", source.columns), expected,
          [&](const Kernels& kernels) {
            Stored out = Stored::random(format, source.rows, source.columns);
            for (int64_t block = 0; block < blocks; ++block) {
              kernels.quantize_block(source.view(), block, bits, out.bytes.data(), out.scales.data());
            }
            double found = 0;
            for (int64_t i = 0; i < blocks * 16 * width; ++i) {
              found += std::pow(out.at(i / width, i % width) - weight(i), 2);
            }
            return Floats{float(found)};
          });
}

TEST(weights_get_the_scale_of_the_scalar_search) {
  for (uint8_t bits : {3, 4, 5, 6, 8}) {
    const Storage format{Format::kFloat16, {bits}};
    for (Format from : kFloatFormats) {
      for (auto [rows, columns] : {std::pair{1, 1}, {3, 31}, {16, 32}, {17, 33}, {31, 7}, {37, 77}}) {
        check_quantizer(Stored::random(from, rows, columns), format);
      }
      check_quantizer(Stored(from, 5, 40), format);
    }
  }
}

// Each target is a word of the unit, shifted, masked and inverted in its own way.
TEST(repacking_moves_each_rows_bits) {
  constexpr int kUnits = 3, kCounts[] = {3, 2, 2}, kSizes[] = {4, 2, 1}, kTargets = 7;
  for (auto [rows, unit_bytes] : {std::pair{1, 5}, {16, 18}, {37, 210}, {20, 4 * kMaxUnitWords}}) {
    const Stored source = Stored::random(kInt8, 48, 32 * 30);
    const std::vector<uint8_t> bytes(source.bytes.begin(), source.bytes.begin() + rows * kUnits * unit_bytes);
    const int blocks = (rows + 15) / 16;
    std::vector<Move> moves;
    std::vector<uint32_t> inverted;
    for (uint32_t i = 0; i < kTargets; ++i) {
      moves.push_back({i * 13 % (unit_bytes / 4), i, i % 2 * i, (1 - i % 2) * i, 0xfff7ff7f - i});
      inverted.push_back(0x80010203 * i);
    }
    std::vector<int64_t> order(rows);
    std::iota(order.begin(), order.end(), 0);
    const bool is_reordered = rows > 32;
    if (is_reordered) std::reverse(order.begin(), order.end());
    Expected expected;
    for (int output = 0, first = 0; output < 3; first += kCounts[output++]) {
      for (int i = 0; i < blocks * kUnits * kCounts[output] * 16; ++i) {
        const int unit = i / 16 / kCounts[output], row = unit / kUnits * 16 + i % 16;
        const Move& move = moves[first + i / 16 % kCounts[output]];
        uint32_t word = 0;
        if (row < rows)
          std::memcpy(&word, &bytes[(order[row] * kUnits + unit % kUnits) * unit_bytes + 4 * move.word], 4);
        word = (word << move.left >> move.right & move.mask) ^ inverted[move.target];
        for (int byte = 0; byte < kSizes[output]; ++byte) expected.add(word >> 8 * byte & 255);
      }
    }
    compare(text(rows, "rows of", unit_bytes), expected,
            [&, rows = rows, unit_bytes = unit_bytes](const Kernels& kernels) {
              Repacking job{bytes.data(), rows,     kUnits,          unit_bytes,
                            moves.data(), kTargets, inverted.data(), kTargets};
              job.row_order = is_reordered ? order.data() : nullptr;
              std::vector<uint8_t> outputs[3];
              for (int i = 0; i < 3; ++i) {
                outputs[i].resize(blocks * kUnits * kCounts[i] * 16 * kSizes[i]);
                job.outputs[i] = {outputs[i].data(), kCounts[i], kSizes[i]};
              }
              for (int block = 0; block < blocks; ++block) kernels.repack_block(job, block);
              Floats found;
              for (const auto& output : outputs) found.insert(found.end(), output.begin(), output.end());
              return found;
            });
  }
}

}  // namespace
}  // namespace tlu::test
