// The process's one team of worker threads.
#pragma once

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
// must not allocate. While the team works for another caller, the tasks run on this caller's thread alone.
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

}  // namespace tlu
