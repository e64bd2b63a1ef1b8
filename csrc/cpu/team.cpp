#include "cpu/team.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "cpu/platform.h"

namespace tlu {
namespace {

// Long enough to stay awake while Python picks the next token, short enough to cost nothing when idle.
constexpr std::chrono::microseconds kAwakeTime{1000};
constexpr int kSpinsPerYield = 256;
constexpr int kMaxThreads = 256;

// Spins for a few microseconds, then offers the core to a thread that may hold a task.
template <class Condition>
bool spin_briefly(const Condition& ready) {
  for (int spin = 0; spin < kSpinsPerYield; ++spin) {
    if (ready()) return true;
    platform::relax();
  }
  std::this_thread::yield();
  return false;
}

// Consecutive tasks. Their owner takes them from the front, so that it reads memory in order, and a thread
// that has run out of its own takes them from the back.
class alignas(64) Share {
 public:
  void assign(uint64_t begin, uint64_t end) { bounds_.store(begin << 32 | end); }

  bool empty() const {
    const uint64_t bounds = bounds_.load();
    return bounds >> 32 == uint32_t(bounds);
  }

  // -1 if there is none left.
  int64_t claim(bool front) {
    for (uint64_t bounds = bounds_.load(); bounds >> 32 != uint32_t(bounds);) {
      const uint64_t rest = front ? bounds + (uint64_t{1} << 32) : bounds - 1;
      if (bounds_.compare_exchange_weak(bounds, rest)) return front ? bounds >> 32 : uint32_t(rest);
    }
    return -1;
  }

 private:
  std::atomic<uint64_t> bounds_{0};
};

// Gives each of `size` shares an even part of `count` tasks.
void deal(Share* shares, int size, int64_t count) {
  for (int rank = size - 1; rank >= 0; --rank)
    shares[rank].assign(count * rank / size, count * (rank + 1) / size);
}

// Calls run(task) for this rank's share, and then for what is left of the others. Gives how many it ran.
template <class Run>
int64_t drain(Share* shares, int size, int rank, const Run& run) {
  int64_t done = 0;
  for (int offset = 0; offset < size; ++offset) {
    Share& share = shares[(rank + offset) % size];
    for (int64_t task; (task = share.claim(offset == 0)) >= 0; ++done) run(task);
  }
  return done;
}

// A job ends when its tasks are done, not when every thread has checked in. So a worker that is asleep or
// has lost its core delays nobody, unless it holds a task.
class Team {
 public:
  bool try_run(int threads, int64_t count, TaskFunction function, const void* context, TaskScratch& scratch) {
    if (busy_.exchange(true, std::memory_order_acquire)) return false;
    const int size = resize(threads);
    function_ = function;
    context_ = context;
    leader_core_.store(platform::current_core(), std::memory_order_relaxed);
    unfinished_.store(count, std::memory_order_relaxed);
    deal(shares_, size, count);
    if (sleeping_.load() > started_ - size) {
      std::lock_guard lock(sleep_mutex_);
      wake_.notify_all();
    }
    work(0, scratch);
    while (!spin_briefly([&] { return unfinished_.load(std::memory_order_acquire) == 0; })) {
    }
    busy_.store(false, std::memory_order_release);
    return true;
  }

 private:
  int resize(int size) {
    try {
      for (; started_ < size; ++started_) {
        std::unique_ptr<TaskScratch> scratch(new TaskScratch);
        std::thread([this, rank = started_, scratch = std::move(scratch)] {
          serve(rank, *scratch);
        }).detach();
      }
    } catch (const std::exception&) {
      size = started_;  // The system has no more threads or memory to give, and fewer do the same job.
    }
    if (size_.load() != size) {
      std::lock_guard lock(sleep_mutex_);
      size_.store(size);
      wake_.notify_all();
    }
    return size;
  }

  // The job's fields are read only after a claim, which keeps the job from ending.
  void work(int rank, TaskScratch& scratch) {
    const int64_t done =
        drain(shares_, size_.load(), rank, [&](int64_t task) { function_(context_, task, scratch); });
    if (done) unfinished_.fetch_sub(done, std::memory_order_release);
  }

  [[noreturn]] void serve(int rank, TaskScratch& scratch) {
    const auto needed = [&] { return !shares_[rank].empty(); };
    while (true) {
      const auto spin_deadline = std::chrono::steady_clock::now() + kAwakeTime;
      while (!spin_briefly(needed)) {
        if (std::chrono::steady_clock::now() < spin_deadline) continue;
        std::unique_lock lock(sleep_mutex_);
        ++sleeping_;
        wake_.wait(lock, needed);
        --sleeping_;
        break;
      }
      // A scheduler that saves power may wake a worker on the core of its waker, and leave it there.
      platform::leave_core(leader_core_.load(std::memory_order_relaxed));
      work(rank, scratch);
    }
  }

  Share shares_[kMaxThreads];

  alignas(64) std::atomic<int64_t> unfinished_{0};
  TaskFunction function_ = nullptr;
  const void* context_ = nullptr;
  std::atomic<int> leader_core_{-1};

  alignas(64) std::atomic<int> size_{1};
  std::atomic<int> sleeping_{0};

  alignas(64) std::atomic<bool> busy_{false};
  int started_ = 1;
  std::mutex sleep_mutex_;
  std::condition_variable wake_;
};

// Never destroyed, because its threads live until the process exits. A fork's child has none of those
// threads, so it starts a new team in the old one's memory.
Team& team() {
  static Team* current = [] {
    platform::after_fork([] { new (current) Team; });
    return new Team;
  }();
  return *current;
}

// Null if there is no memory for it.
TaskScratch* thread_scratch() {
  thread_local std::unique_ptr<TaskScratch> scratch;
  if (!scratch) scratch.reset(new (std::nothrow) TaskScratch);
  return scratch.get();
}

thread_local bool is_on_torch_threads = false;

void run_on_torch_threads(int threads, int64_t count, TaskFunction function, const void* context) {
  std::vector<Share> shares(threads);
  deal(shares.data(), threads, count);
  std::atomic<int> next_rank{0};
  auto work = [&] {
    TaskScratch* scratch = thread_scratch();
    if (scratch)
      drain(shares.data(), threads, next_rank++, [&](int64_t task) { function(context, task, *scratch); });
  };
  platform::openmp_parallel()([](void* job) { (*static_cast<decltype(work)*>(job))(); }, &work, threads, 0);
}

}  // namespace

OnTorchThreads::OnTorchThreads() { is_on_torch_threads = platform::openmp_parallel() != nullptr; }
OnTorchThreads::~OnTorchThreads() { is_on_torch_threads = false; }

void run_tasks(int threads, int64_t count, TaskFunction function, const void* context) {
  TaskScratch* scratch = thread_scratch();
  if (!scratch) throw std::bad_alloc();
  threads = std::min(threads, kMaxThreads);
  const bool is_shared = threads > 1 && count > 1 && count <= INT32_MAX;
  if (is_shared && is_on_torch_threads) return run_on_torch_threads(threads, count, function, context);
  if (is_shared && team().try_run(threads, count, function, context, *scratch)) return;
  for (int64_t index = 0; index < count; ++index) function(context, index, *scratch);
}

}  // namespace tlu
