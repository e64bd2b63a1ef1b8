// Memory that is kept from one step to the next.
#pragma once

#include <cstdint>
#include <memory>
#include <new>

#include "cpu/kernels.h"

namespace tlu {

constexpr int64_t ceiling_divide(int64_t a, int64_t b) { return (a + b - 1) / b; }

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

// The most query rows that one attention task takes.
constexpr int kQueryRows = 256;

// What one task needs, whichever thread it lands on.
struct alignas(64) TaskScratch {
  float panel[kPanelFloats];
  float results[kQueryRows * kKeyBlock];
};

inline TaskScratch& task_scratch() {
  thread_local const std::unique_ptr<TaskScratch> scratch(new TaskScratch);
  return *scratch;
}

}  // namespace tlu
