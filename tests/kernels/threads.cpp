// The thread team. Tasks write plain memory, so that ThreadSanitizer judges the team's ordering.
#include <chrono>
#include <numeric>
#include <thread>

#include "cpu/team.h"
#include "harness.h"

namespace tlu::test {
namespace {

// Whether each task of each job ran once. The pauses are long enough for workers to fall asleep.
bool run_jobs(int jobs, int most_threads = 6) {
  bool right = true;
  for (int job = 0; job < jobs; ++job) {
    std::vector<int> runs(job * 7 % (7 * most_threads - 2));
    parallel_for(most_threads - job / 8 % most_threads, runs.size(), [&](int64_t task) {
      ++runs[task];
      if (task % 4 == 0) std::this_thread::yield();  // Lets workers in, however few cores there are.
    });
    right &= runs == std::vector<int>(runs.size(), 1);
    if (job % 50 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(3));
  }
  return right;
}

TEST(every_task_runs_once_as_the_team_grows_shrinks_and_sleeps) { expect(run_jobs(500), "tasks ran once"); }

TEST(sixty_four_threads_run_every_task_once) { expect(run_jobs(100, 64), "tasks ran once"); }

// Waits for up to ten seconds until `count` tasks have come here, which takes as many threads.
bool meet(std::atomic<int>& arrived, int count) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(10);
  for (++arrived; arrived < count && std::chrono::steady_clock::now() < deadline;) std::this_thread::yield();
  return arrived >= count;
}

TEST(a_second_caller_gets_workers_too) {
  std::atomic<int> arrived{0}, met{0};
  std::atomic<bool> is_holding{false}, is_over{false};
  std::thread first([&] {
    const auto caller = std::this_thread::get_id();
    parallel_for(2, 2, [&](int64_t) {
      const bool is_caller = std::this_thread::get_id() == caller;
      if (is_caller) is_holding = true;
      while (is_caller ? !is_over : !is_holding) std::this_thread::yield();
    });
  });
  while (!is_holding) std::this_thread::yield();
  parallel_for(4, 2, [&](int64_t) { met += meet(arrived, 2); });
  is_over = true;
  first.join();
  expect(met == 2, "the second caller's two tasks ran at once");
}

TEST(tasks_see_all_of_their_prelude) {
  for (int threads : {1, 3, 64}) {
    Prelude prelude;
    std::vector<int> steps(10), sums(100);
    parallel_for(threads, sums.size(), [&](int64_t task) {
      prelude.help(steps.size(), [&](int64_t step) {
        std::this_thread::yield();
        ++steps[step];
      });
      prelude.wait(steps.size());
      sums[task] = std::accumulate(steps.begin(), steps.end(), 0);
    });
    expect(sums == std::vector<int>(100, 10), text(threads, "threads"));
  }
}

TEST(more_callers_than_the_team_has_room_for_all_finish) {
  bool right[20] = {};
  std::vector<std::thread> callers;
  for (bool& result : right) callers.emplace_back([&result] { result = run_jobs(60); });
  for (std::thread& caller : callers) caller.join();
  for (bool result : right) expect(result, "tasks ran once");
}

TEST(tasks_that_run_at_once_have_their_own_scratch) {
  std::vector<int> intact(64);
  parallel_for(5, intact.size(), [&](int64_t task, TaskScratch& scratch) {
    scratch.results[0] = task;
    std::this_thread::yield();
    intact[task] = scratch.results[0] == task;
  });
  expect(intact == std::vector<int>(64, 1), "no other task wrote to the scratch");
}

TEST(a_task_can_start_a_job) {
  std::vector<int> runs(36);
  parallel_for(3, 6,
               [&](int64_t outer) { parallel_for(3, 6, [&](int64_t inner) { ++runs[outer * 6 + inner]; }); });
  expect(runs == std::vector<int>(36, 1), "tasks ran once");
}

}  // namespace
}  // namespace tlu::test
