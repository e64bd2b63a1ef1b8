// One step's attention for all segments: rope, the cache, and the split of the work into tasks.
#pragma once

#include <map>
#include <vector>

#include "cpu/decoder.h"
#include "cpu/scratch.h"

namespace tlu {

// Which segment a row of the batch belongs to, and which of its tokens it is.
struct Place {
  int segment;
  int index;
};

// For each layer: plan, prepare each token, run, and gather each token. The calls for different tokens may be
// made on different threads.
class AttentionStage {
 public:
  AttentionStage(Processor processor, const Architecture& architecture, const std::vector<Segment>& segments,
                 const std::vector<Place>& places);

  void plan(int layer);
  // Normalises and turns the token's query and key, in place, and writes its key and value to the cache.
  void prepare(int token, float* query, float* key, const float* value) const;
  void run() const;
  // Joins the token's partial results into out[heads][head_dim].
  void gather(int token, float* out) const;

 private:
  // A segment's visible keys, from slot `begin`, cut into ranges that are attended to separately.
  struct Split {
    int first_token;
    int64_t window;
    int64_t begin;
    int64_t range_keys;
    int64_t ranges;
    int64_t first_result;
  };
  struct Task {
    int segment;
    int kv_head;
    int first;
    int tokens;
    int64_t range;
  };

  int group() const { return architecture_.heads / architecture_.kv_heads; }
  int64_t query_row(int kv_head, int token) const {
    return (kv_head * int64_t(places_.size()) + token) * group();
  }
  int64_t result_row(int segment, int64_t range, int kv_head, int index) const;
  char* cached(const Cache& cache, int half, int kv_head, int64_t slot) const;
  // The step's cosines and sines, [tokens][2][pairs]. Layers with the same rope share them.
  const float* turns(const Rope& rope);

  Processor processor_;
  const Architecture& architecture_;
  const std::vector<Segment>& segments_;
  const std::vector<Place>& places_;
  std::map<const float*, std::vector<float>> turns_;
  float* queries_;  // [kv_heads][tokens][group][head_dim]

  int layer_ = 0;
  const float* layer_turns_ = nullptr;
  std::vector<Split> splits_;
  std::vector<Task> tasks_;
  float *outputs_ = nullptr, *peaks_ = nullptr, *totals_ = nullptr;  // by result_row
};

}  // namespace tlu
