// The process's one team of worker threads.
#pragma once

#include <atomic>
#include <cstdint>
#include <type_traits>

#include "cpu/scratch.h"

namespace tlu {

using TaskFunction = void (*)(const void* context, int64_t index, TaskScratch&);

void run_tasks(int threads, int64_t count, TaskFunction function, const void* context);

// While one exists, this thread's tasks run on torch's OpenMP threads in place of the team. It is for work
// between torch's own operators, where the idle threads of either pool would spin against the other's.
struct OnTorchThreads {
  OnTorchThreads();
  ~OnTorchThreads();
};

// Calls task(i), or task(i, scratch), for each i in [0, count) on up to `threads` threads, the caller's among
// them, and returns when all are done. Each thread mostly gets consecutive tasks. They must not throw, and so
// must not allocate. Callers on several threads share the team.
template <class Task>
void parallel_for(int threads, int64_t count, const Task& task) {
  const auto call = [](const void* context, int64_t index, [[maybe_unused]] TaskScratch& scratch) {
    if constexpr (std::is_invocable_v<Task, int64_t>) {
      (*static_cast<const Task*>(context))(index);
    } else {
      (*static_cast<const Task*>(context))(index, scratch);
    }
  };
  run_tasks(threads, count, call, &task);
}

// A few short steps that all tasks of a job depend on, which saves them a job of their own. A task first
// helps, then does what it can without their results, and then waits. It only ever waits for a step that is
// running, so one thread can do it all.
class Prelude {
 public:
  // Calls step(i) for those i in [0, count) that no other task has taken.
  template <class Step>
  void help(int64_t count, const Step& step) {
    while (next_.load(std::memory_order_relaxed) < count) {
      const int64_t index = next_.fetch_add(1, std::memory_order_relaxed);
      if (index >= count) return;
      step(index);
      done_.fetch_add(1, std::memory_order_release);
    }
  }

  void wait(int64_t count) const;

 private:
  alignas(64) std::atomic<int64_t> next_{0};
  std::atomic<int64_t> done_{0};
};

}  // namespace tlu
