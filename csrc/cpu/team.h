// The process's one team of worker threads.
#pragma once

#include <cstdint>

namespace tlu {

using TaskFunction = void (*)(const void* context, int64_t index);

void run_tasks(int threads, int64_t count, TaskFunction function, const void* context);

// Calls task(i) for each i in [0, count) on up to `threads` threads, the caller's among them, and returns
// when all are done. Each thread mostly gets consecutive tasks, which must not throw. While the team works
// for another caller, the tasks run on this caller's thread alone.
template <class Task>
void parallel_for(int threads, int64_t count, const Task& task) {
  run_tasks(
      threads, count, [](const void* context, int64_t index) { (*static_cast<const Task*>(context))(index); },
      &task);
}

}  // namespace tlu
