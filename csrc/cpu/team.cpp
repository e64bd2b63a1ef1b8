#include "cpu/team.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>

#include "cpu/platform.h"

namespace tlu {
namespace {

// Long enough to stay awake while Python picks the next token, short enough to cost nothing when idle.
constexpr std::chrono::microseconds kAwakeTime{1000};
constexpr int kSpinsPerYield = 64;

// Spins for about a microsecond, then offers the core to a thread that may hold a task.
template <class Condition>
bool spin_briefly(const Condition& ready) {
  for (int spin = 0; spin < kSpinsPerYield; ++spin) {
    if (ready()) return true;
    platform::relax();
  }
  std::this_thread::yield();
  return false;
}

// A job ends when its tasks are done, not when every thread has checked in. So a worker that is asleep or
// has lost its core delays nobody, unless it holds a task.
class Team {
 public:
  bool try_run(int threads, int64_t count, TaskFunction function, const void* context) {
    if (busy_.exchange(true, std::memory_order_acquire)) return false;
    hire(threads - 1);
    function_ = function;
    context_ = context;
    count_ = count;
    unfinished_.store(count, std::memory_order_relaxed);
    unclaimed_.store(count);
    if (sleeping_.load() > hired_ - wanted_.load(std::memory_order_relaxed)) {
      std::lock_guard lock(sleep_mutex_);
      wake_.notify_all();
    }
    work();
    while (!spin_briefly([&] { return unfinished_.load(std::memory_order_acquire) == 0; })) {
    }
    busy_.store(false, std::memory_order_release);
    return true;
  }

 private:
  void hire(int workers) {
    try {
      for (; hired_ < workers; ++hired_) std::thread([this, rank = hired_] { serve(rank); }).detach();
    } catch (const std::system_error&) {
      workers = hired_;  // The system has no more threads to give, and fewer do the same job.
    }
    if (wanted_.load(std::memory_order_relaxed) != workers) {
      std::lock_guard lock(sleep_mutex_);
      wanted_.store(workers);
      wake_.notify_all();
    }
  }

  // The job's fields are read only after a claim, which keeps the job from ending.
  void work() {
    int64_t left = unclaimed_.load(std::memory_order_relaxed);
    while (left > 0) {
      if (!unclaimed_.compare_exchange_weak(left, left - 1, std::memory_order_acquire)) continue;
      function_(context_, count_ - left);
      unfinished_.fetch_sub(1, std::memory_order_release);
      left = unclaimed_.load(std::memory_order_relaxed);
    }
  }

  [[noreturn]] void serve(int rank) {
    const auto needed = [&] { return rank < wanted_.load() && unclaimed_.load() > 0; };
    while (true) {
      const auto bedtime = std::chrono::steady_clock::now() + kAwakeTime;
      while (!spin_briefly(needed)) {
        if (std::chrono::steady_clock::now() < bedtime) continue;
        std::unique_lock lock(sleep_mutex_);
        ++sleeping_;
        wake_.wait(lock, needed);
        --sleeping_;
        break;
      }
      work();
    }
  }

  alignas(64) std::atomic<int64_t> unclaimed_{0};
  std::atomic<int64_t> unfinished_{0};
  TaskFunction function_ = nullptr;
  const void* context_ = nullptr;
  int64_t count_ = 0;

  alignas(64) std::atomic<int> wanted_{0};
  std::atomic<int> sleeping_{0};

  alignas(64) std::atomic<bool> busy_{false};
  int hired_ = 0;
  std::mutex sleep_mutex_;
  std::condition_variable wake_;
};

// Never destroyed, because its threads live until the process exits. A fork's child has none of those
// threads, so it starts a new team.
Team& team() {
  static Team* current = [] {
    platform::after_fork([] { current = new Team; });
    return new Team;
  }();
  return *current;
}

}  // namespace

void run_tasks(int threads, int64_t count, TaskFunction function, const void* context) {
  if (threads > 1 && count > 1 && team().try_run(threads, count, function, context)) return;
  for (int64_t index = 0; index < count; ++index) function(context, index);
}

}  // namespace tlu
