// The kernels that work on one row at a time, and the probes.
#include <cmath>
#include <cstring>

#include "data.h"

namespace tlu::test {
namespace {

// Two of the widest vectors and one element more, and every size below that.
constexpr int kLongest = 33;
// What simd/vector.h promises of e^x, with room for the operations around it.
constexpr double kExponentialError = 3e-7 + 8 * kRounding;

TEST(normalize_in_place_and_not) {
  for (int size = 1; size <= 3 * kLongest; ++size) {
    const Floats x = random_floats(size, size % 7), gain = random_floats(size, 2);
    const float epsilon = 1e-3;
    double squares = 0;
    for (double value : x) squares += value * value;
    Expected expected;
    for (int i = 0; i < size; ++i) {
      const double value = x[i] / std::sqrt(squares / size + epsilon) * gain[i];
      expected.add(value, (size + 8) * kRounding * std::abs(value));
    }
    compare(text("size", size), expected, [&](const Kernels& kernels) {
      Floats out = x;
      kernels.normalize(size % 2 ? x.data() : out.data(), gain.data(), epsilon, size, out.data());
      return out;
    });
  }
}

TEST(activations_of_small_and_huge_gates) {
  for (Activation activation : {Activation::kSilu, Activation::kGeluTanh}) {
    for (int size = 1; size <= kLongest; ++size) {
      for (float peak : {1.0f, 8.0f, 200.0f, 1e6f}) {
        const Floats gate = random_floats(size, peak), up = random_floats(size);
        Expected expected;
        for (int i = 0; i < size; ++i) {
          const double x = gate[i], inner = std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x);
          const double share =
              activation == Activation::kSilu ? 1 / (1 + std::exp(-x)) : (1 + std::tanh(inner)) / 2;
          expected.add(x * share * up[i], kExponentialError * std::abs(x * up[i]));
        }
        compare(text("kind", int(activation), "size", size, "peak", peak), expected,
                [&](const Kernels& kernels) {
                  Floats out = gate;
                  kernels.activate(activation, out.data(), up.data(), size);
                  return out;
                });
      }
    }
  }
}

TEST(scaled_sums) {
  for (int size = 1; size <= kLongest; ++size) {
    const Floats x = random_floats(size), before = random_floats(size);
    Expected expected;
    for (int i = 0; i < size; ++i) expected.add(before[i] + 0.75 * x[i], 4 * kRounding);
    compare(text("size", size), expected, [&](const Kernels& kernels) {
      Floats out = before;
      kernels.add_scaled(x.data(), 0.75f, size, out.data());
      return out;
    });
  }
}

TEST(soft_caps) {
  for (int size = 1; size <= kLongest; ++size) {
    for (float peak : {1.0f, 100.0f, 1e6f}) {
      const Floats x = random_floats(size, peak);
      const double cap = 2 * size;
      Expected expected;
      for (double value : x) expected.add(cap * std::tanh(value / cap), kExponentialError * cap);
      compare(text("size", size, "peak", peak), expected, [&](const Kernels& kernels) {
        Floats out = x;
        kernels.apply_softcap(out.data(), cap, size);
        return out;
      });
    }
  }
}

void check_narrowing(Format format, const Floats& x) {
  Expected expected;
  for (float value : x) expected.add(round_to(format, value));
  compare(text(format, "size", x.size()), expected, [&](const Kernels& kernels) {
    Stored out(format, 1, x.size());
    kernels.narrow(x.data(), x.size(), format, out.bytes.data());
    return out.values();
  });
}

void check_widening(const Stored& matrix) {
  Expected expected;
  for (float value : matrix.values()) expected.add(value);
  compare(text(matrix.storage, matrix.rows, "x", matrix.columns), expected, [&](const Kernels& kernels) {
    Floats all, out(matrix.columns);
    for (int64_t row = 0; row < matrix.rows; ++row) {
      kernels.widen_row(matrix.view(), row, out.data());
      all.insert(all.end(), out.begin(), out.end());
    }
    return all;
  });
}

TEST(conversions_of_every_size) {
  for (int size = 1; size <= 2 * kLongest; ++size) {
    for (Format format : kFloatFormats) check_narrowing(format, random_floats(size));
    for (Storage format : kFormats) check_widening(Stored::random(format, 19, size));
    for (Storage format : kLayouts) check_widening(Stored::random(format, 19, size % 16 ? size : 16 * size));
  }
}

TEST(conversions_of_every_value_and_every_tie) {
  for (Format format : {Format::kFloat16, Format::kBFloat16}) {
    Stored all(format, 1, 1 << 16);
    Floats x = {65519.99f, 65520, 1e5, -3e38, 3.4e38, 1e-40};
    for (int64_t i = 0; i < all.columns; ++i) {
      const uint16_t bits = i;
      std::memcpy(&all.bytes[2 * i], &bits, 2);
      const float value = decode(format, bits), tie = value / 2 + decode(format, bits + 1) / 2;
      x.insert(x.end(), {value, std::nextafter(tie, -INFINITY), tie, std::nextafter(tie, INFINITY)});
    }
    check_widening(all);
    check_narrowing(format, x);
  }
}

TEST(probes_stay_in_their_buffer_and_count_their_work) {
  for (const Kernels* kernels : instruction_sets()) {
    for (int64_t size : {0, 255, 4096, 100'003}) {
      const std::vector<uint8_t> data(size);
      for (int streams : {1, 3, 4}) {
        const int64_t read = kernels->probe_reading(data.data(), size, streams);
        expect(read <= size && read > size - 1024 * streams, text(kernels->name, "read", read, "of", size));
      }
    }
    for (auto probe : {kernels->probe_floats, kernels->probe_integers}) {
      expect(probe(1) > 0 && probe(5) == 5 * probe(1), text(kernels->name, "counts its rounds"));
    }
  }
}

}  // namespace
}  // namespace tlu::test
