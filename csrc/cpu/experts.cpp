// A mixture of experts. Each token is copied once for each expert that it picks, and the copies are sorted by
// expert. Then all experts run as one job, in which each is read once and the idle ones not at all.
#include <cmath>
#include <numeric>
#include <stdexcept>

#include "cpu/blocks.h"

namespace tlu {
namespace {

struct Pick {
  int expert;
  float weight;  // of its output
  int row;       // among the sorted copies
};

// The best `block.chosen` of one token's scores, with their weights. NaN still gives experts that exist.
void choose(const Kernels& kernels, const Experts& block, float* scores, Pick* picks) {
  const int count = block.experts.size();
  // A softmax keeps the order of the scores, so only the chosen ones need it.
  const float peak = *std::max_element(scores, scores + count);
  if (block.sigmoid) kernels.activate(Activation::kSigmoid, scores, nullptr, count);
  const auto weight_of = [&](int i) { return block.sigmoid ? scores[i] : std::exp(scores[i] - peak); };
  float biased_scores[kMaxExperts];
  for (int i = 0; i < count; ++i)
    biased_scores[i] = scores[i] + (block.choice_bias ? block.choice_bias[i] : 0);

  float total = !block.sigmoid ? 0 : block.renormalize ? 1e-6f : 1;
  for (int i = 0; i < count && !block.sigmoid && !block.renormalize; ++i) total += weight_of(i);
  for (Pick* pick = picks; pick < picks + block.chosen; ++pick) {
    const int best = std::max_element(biased_scores, biased_scores + count) - biased_scores;
    *pick = {best, weight_of(best), 0};
    if (block.renormalize) total += pick->weight;
    biased_scores[best] = -INFINITY;
  }
  for (Pick* pick = picks; pick < picks + block.chosen; ++pick)
    pick->weight = pick->weight / total * (block.scales ? block.scales[pick->expert] : 1);
}

// `x` through one of the block's own norms, if it has that one. The result lasts until the next call.
Activations through(const Batch& batch, Norm Experts::* norm, const Activations& x) {
  if (!(batch.block<Experts>().*norm).gains) return x;
  thread_local Buffer buffer;
  return batch.normalized(
      x.values, [&](int segment) { return batch.block<Experts>(segment).*norm; }, x.forms(), buffer);
}

// Each token's picks, [tokens][chosen].
std::vector<Pick> pick_experts(const Batch& batch, const Activations& x) {
  const Experts& block = batch.block<Experts>();
  if (int64_t{batch.tokens()} * block.chosen > INT32_MAX)
    throw std::length_error("there are too many tokens");
  thread_local Buffer buffer;
  const Activations scores = buffer.reserve(batch.tokens(), block.experts.size());
  const auto routes = batch.routes([&](int segment) { return &batch.block<Experts>(segment).router; });
  Projector(batch.processor, routes, x, 0).compute_all({scores.values});
  std::vector<Pick> picks(int64_t{batch.tokens()} * block.chosen);
  for_each_token(batch.processor, batch.tokens(), [&](int token) {
    choose(batch.processor.kernels, block, scores.row(token), &picks[int64_t{token} * block.chosen]);
  });
  return picks;
}

// Gives each pick its row, by a counting sort, and each run of rows with one expert and one adapter a route.
std::vector<Route> sort_by_expert(const Batch& batch, std::vector<Pick>& picks) {
  const Experts& block = batch.block<Experts>();
  std::vector<int> next_row(block.experts.size() + 1), sorted(picks.size());
  for (const Pick& pick : picks) ++next_row[pick.expert + 1];
  std::partial_sum(next_row.begin(), next_row.end(), next_row.begin());
  for (size_t i = 0; i < picks.size(); ++i) sorted[picks[i].row = next_row[picks[i].expert]++] = i;

  std::vector<Route> routes;
  const auto key = [&](int i) { return std::pair{picks[i].expert, batch.segment_of(i / block.chosen)}; };
  for (int begin = 0, end = 1; begin < int(sorted.size()); begin = end++) {
    const auto [expert, segment] = key(sorted[begin]);
    while (end < int(sorted.size()) && key(sorted[end]) == key(sorted[begin])) ++end;
    routes.push_back({batch.block<Experts>(segment).experts[expert].linears, begin, end - begin});
  }
  return joined(std::move(routes));
}

}  // namespace

void run_experts(const Batch& batch, const Activations& input, float* out) {
  const Experts& block = batch.block<Experts>();
  std::vector<Pick> picks = pick_experts(batch, through(batch, &Experts::router_norm, input));
  const Activations x = through(batch, &Experts::input_norm, input);
  const std::vector<Route> routes = sort_by_expert(batch, picks);
  const auto picks_of = [&](int token) { return &picks[int64_t{token} * block.chosen]; };

  thread_local Buffer input_buffer, output_buffer;
  const Activations inputs = input_buffer.reserve(picks.size(), x.width, forms_read(routes, Dense::kGate, 2));
  const Activations outputs = output_buffer.reserve(picks.size(), x.width);
  for_each_token(batch.processor, batch.tokens(), [&](int token) {
    for (const Pick* pick = picks_of(token); pick < picks_of(token) + block.chosen; ++pick) {
      if (inputs.values) std::copy_n(x.row(token), x.width, inputs.row(pick->row));
      if (inputs.groups) std::copy(x.groups_of(token), x.groups_of(token + 1), inputs.groups_of(pick->row));
    }
  });
  run_mlps(batch.processor, routes, block.experts[0].activation, inputs, outputs.values);
  for_each_token(batch.processor, batch.tokens(), [&](int token) {
    float* sum = out + token * x.width;
    std::fill_n(sum, x.width, 0.0f);
    for (const Pick* pick = picks_of(token); pick < picks_of(token) + block.chosen; ++pick)
      batch.processor.kernels.add_scaled(outputs.row(pick->row), pick->weight, x.width, sum);
  });
}

}  // namespace tlu
