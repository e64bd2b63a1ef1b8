// The thread team. Tasks write plain memory, so that ThreadSanitizer judges the team's ordering.
#include <chrono>
#include <thread>

#include "cpu/team.h"
#include "harness.h"

namespace tlu::test {
namespace {

// Whether each task of each job ran once. The pauses are long enough for workers to fall asleep.
bool run_jobs(int jobs) {
  bool right = true;
  for (int job = 0; job < jobs; ++job) {
    std::vector<int> runs(job * 7 % 40);
    parallel_for(1 + job / 8 % 6, runs.size(), [&](int64_t task) {
      ++runs[task];
      if (task % 4 == 0) std::this_thread::yield();  // Lets workers in, however few cores there are.
    });
    right &= runs == std::vector<int>(runs.size(), 1);
    if (job % 50 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(3));
  }
  return right;
}

TEST(every_task_runs_once_as_the_team_grows_shrinks_and_sleeps) { expect(run_jobs(500), "tasks ran once"); }

TEST(several_callers_share_the_team) {
  bool right[3] = {};
  std::vector<std::thread> callers;
  for (bool& result : right) callers.emplace_back([&result] { result = run_jobs(200); });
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
