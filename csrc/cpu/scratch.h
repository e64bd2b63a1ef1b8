// Memory that is kept from one step to the next.
#pragma once

#include <cstdint>
#include <memory>
#include <new>

#include "cpu/kernels.h"

namespace tlu {

// An uninitialised array on a cache-line boundary. It only grows, and forgets its contents when it does.
template <class Element>
class Scratch {
 public:
  Element* reserve(int64_t count) {
    if (count > capacity_) {
      capacity_ = 0;
      data_.reset();
      data_.reset(static_cast<Element*>(::operator new(count * sizeof(Element), kAlignment)));
      capacity_ = count;
    }
    return data_.get();
  }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Free {
    void operator()(Element* data) const { ::operator delete(data, kAlignment); }
  };
  std::unique_ptr<Element, Free> data_;
  int64_t capacity_ = 0;
};

// The most query heads that a model may have. An attention task needs a row of scores for each.
constexpr int kMaxHeads = 1024;
constexpr int kMaxHeadDim = 1024;
constexpr int kMaxExperts = 1024;
// The widest matrix that can be read in a file's own layout. No layout has over 10 bits for a weight.
constexpr int kMaxDeferredColumns = 32768;

// What a task may use while it runs. Each thread has one, so that no task allocates.
struct alignas(64) TaskScratch {
  float panel[kPanelFloats];
  float results[kMaxHeads * kKeyBlock];
  uint8_t strip[kStripRows * kMaxDeferredColumns * 10 / 8];  // Pages that no task touches take no memory.
};

}  // namespace tlu
