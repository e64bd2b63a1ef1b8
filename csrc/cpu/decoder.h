// The decoder from token ids to logits, for several sequences at once. torch_lm_utils/decoder/forward.py
// defines the same in torch.
#pragma once

#include <cstdint>
#include <vector>

#include "cpu/model.h"

namespace tlu {

// Writes the first layer's input for `count` ids to hidden[count][hidden].
void embed(const Kernels&, const Decoder&, const int64_t* ids, int64_t count, float* hidden);

// Which tokens' outputs the caller needs. The others stop once they have left their mark on every state.
enum class Outputs { kAll, kLastOfEachSegment, kNone };

// Runs `hidden` ([tokens of all segments][hidden]) through the layers and brings the states forward. The
// outputs replace its first rows.
void run_layers(Processor, const std::vector<Segment>&, Outputs, float* hidden);

// logits[token] = head(norm(hidden[token])). All heads have the same number of rows. States are not used.
void run_head(Processor, const std::vector<Segment>&, const float* hidden, float* logits);

// The segments, each cut down to its last token.
std::vector<Segment> last_tokens(std::vector<Segment> segments);

}  // namespace tlu
