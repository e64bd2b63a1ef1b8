// The gated delta rule. Tokens go one after another, and threads share out the rows of the memory.
#include <cmath>

#include "cpu/blocks.h"

namespace tlu {
namespace {

// With keys of 128, a task's rows stay in the first-level cache for all of its tokens.
constexpr int kTaskRows = 32;

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

// One layer's delta rule for a whole batch. Call its three stages in order.
class DeltaStep {
 public:
  explicit DeltaStep(const Batch& batch)
      : batch_(batch),
        block_(batch.block<DeltaRule>()),
        routes_(batch.routes([&](int segment) { return batch.block<DeltaRule>(segment).linears; })),
        keys_(block_.key_heads() * block_.key_dim) {
    thread_local Buffer mixed, gates, rates, decays, recalled;
    mixed_ = mixed.reserve(batch.tokens(), block_.taps.channels);
    gates_ =
        gates.reserve(batch.tokens(), block_.values(), forms_read(routes_, DeltaRule::kOutput).with_floats());
    rates_ = rates.reserve(batch.tokens(), block_.value_heads());
    decays_ = decays.reserve(batch.tokens(), block_.value_heads());
    recalled_ = recalled.reserve(batch.tokens(), block_.values());
  }

  // Makes each token's queries, keys, values, rates and decays.
  void project(const Activations& x) const {
    thread_local Buffer buffer;
    const Activations projected = buffer.reserve(batch_.tokens(), mixed_.width);
    Projector(batch_.processor, routes_, x, DeltaRule::kMixed, 4)
        .compute_all({projected.values, gates_.values, rates_.values, decays_.values});

    // With these gains an RMS norm gives keys of length 1, and queries of length 1 / sqrt(key_dim).
    const int size = block_.key_dim;
    const std::vector<float> query_gains(size, 1.0f / size), key_gains(size, 1 / std::sqrt(float(size)));
    const Kernels& kernels = batch_.processor.kernels;
    for_each_token(batch_.processor, batch_.tokens(), [&](int token) {
      const DeltaRule& adapted = batch_.block<DeltaRule>(batch_.segment_of(token));
      float* row = mixed_.row(token);
      convolve_token(batch_, adapted.taps, projected, token, row);
      kernels.activate(Activation::kSilu, row, nullptr, mixed_.width);
      for (int64_t i = 0; i < 2 * keys_; i += size)
        kernels.normalize(row + i, (i < keys_ ? query_gains : key_gains).data(), 1e-6f / size, size, row + i);
      kernels.activate(Activation::kSigmoid, rates_.row(token), nullptr, rates_.width);
      for (int head = 0; head < decays_.width; ++head) {
        float& decay = decays_.row(token)[head];
        const float exponent = adapted.decay_scales[head] * softplus(decay + adapted.decay_biases[head]);
        decay = exponent < -60 ? 0 : std::exp(exponent);  // Keeps slow subnormals out of the memory.
      }
    });
  }

  // Brings each sequence's memory forward, and reads it for each token.
  void recur() const {
    const int heads = block_.value_heads(), size = block_.value_dim(), parts = divide_up(size, kTaskRows);
    parallel_for(batch_.processor.threads, batch_.segments.size() * heads * parts, [&](int64_t index) {
      const int segment = index / parts / heads, head = index / parts % heads,
                row = index % parts * kTaskRows;
      const int token = batch_.first_token(segment);
      const int64_t channel = head * size + row, held = block_.memory_offset() + channel * block_.key_dim;
      const float* query = mixed_.row(token) + head / (heads / block_.key_heads()) * block_.key_dim;
      batch_.processor.kernels.delta_rule(
          {batch_.segments[segment].tokens, std::min(kTaskRows, size - row), block_.key_dim, query,
           query + keys_, mixed_.row(token) + 2 * keys_ + channel, mixed_.width, rates_.row(token) + head,
           decays_.row(token) + head, heads, batch_.state_before(segment) + held,
           batch_.state_after(segment) + held, recalled_.row(token) + channel, recalled_.width});
    });
  }

  void write(float* out) const {
    for_each_token(batch_.processor, batch_.tokens(), [&](int token) {
      float* row = recalled_.row(token);
      batch_.normalize(batch_.block<DeltaRule>(batch_.segment_of(token)).norm, row, recalled_.width, row);
      batch_.processor.kernels.activate(Activation::kSilu, gates_.row(token), row, gates_.width);
      gates_.quantize(batch_.processor.kernels, token);
    });
    Projector(batch_.processor, routes_, gates_, DeltaRule::kOutput).compute_all({out});
  }

 private:
  const Batch& batch_;
  const DeltaRule& block_;
  const std::vector<Route> routes_;
  const int64_t keys_;  // the width of all queries, and of all keys
  Activations mixed_;   // queries, keys and values
  Activations gates_, rates_, decays_, recalled_;
};

}  // namespace

void run_delta_rule(const Batch& batch, const Activations& x, float* out) {
  const DeltaStep step(batch);
  step.project(x);
  step.recur();
  step.write(out);
}

}  // namespace tlu
