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
class Job {
 public:
  // `core` is the one that workers should keep off, or -1.
  void start(int size, int core, int64_t count, TaskFunction function, const void* context) {
    function_ = function;
    context_ = context;
    size_.store(size, std::memory_order_relaxed);
    core_.store(core, std::memory_order_relaxed);
    unfinished_.store(count, std::memory_order_relaxed);
    deal(shares_, size, count);
  }

  bool needs(int rank) const { return !shares_[rank].empty(); }
  int core() const { return core_.load(std::memory_order_relaxed); }
  bool is_done() const { return unfinished_.load(std::memory_order_acquire) == 0; }

  // The function and its context are read only after a claim, which keeps the job from ending.
  void work(int rank, TaskScratch& scratch) {
    const int64_t done = drain(shares_, size_.load(std::memory_order_relaxed), rank,
                               [&](int64_t task) { function_(context_, task, scratch); });
    if (done) unfinished_.fetch_sub(done, std::memory_order_release);
  }

 private:
  Share shares_[kMaxThreads];
  alignas(64) std::atomic<int64_t> unfinished_{0};
  TaskFunction function_ = nullptr;
  const void* context_ = nullptr;
  std::atomic<int> size_{1};
  std::atomic<int> core_{-1};
};

// Where one worker sleeps. Waking a worker that is awake costs one load.
class alignas(64) Sleeper {
 public:
  template <class Condition>
  void sleep_unless(const Condition& is_needed) {
    std::unique_lock lock(mutex_);
    is_asleep_.store(true);
    if (is_needed()) is_asleep_.store(false);
    woken_.wait(lock, [&] { return !is_asleep_.load(); });
  }

  void wake() {
    if (!is_asleep_.load()) return;
    std::unique_lock lock(mutex_);
    is_asleep_.store(false);
    lock.unlock();
    woken_.notify_one();
  }

 private:
  std::atomic<bool> is_asleep_{false};
  std::mutex mutex_;
  std::condition_variable woken_;
};

// Each calling thread has a job of its own, and rank 0 in it. The worker of rank r serves all jobs that have
// more than r threads.
class Team {
 public:
  bool try_run(int threads, int64_t count, TaskFunction function, const void* context, TaskScratch& scratch) {
    const int slot = take_slot();
    if (slot < 0) return false;
    // Each of the other callers keeps a core busy.
    const int others = __builtin_popcount(taken_slots_.load(std::memory_order_relaxed)) - 1;
    const int size = start_workers(std::clamp<int64_t>(threads - others, 1, count));
    Job& job = jobs_[slot];
    job.start(size, others ? -1 : platform::current_core(), count, function, context);
    for (int rank = 1; rank < size; ++rank) sleepers_[rank].wake();
    job.work(0, scratch);
    while (!spin_briefly([&] { return job.is_done(); })) {
    }
    taken_slots_.fetch_and(~(1u << slot), std::memory_order_release);
    return true;
  }

 private:
  static constexpr int kMaxCallers = 16;

  // -1 if all are taken.
  int take_slot() {
    for (int slot = 0; slot < kMaxCallers; ++slot) {
      if (taken_slots_.fetch_or(1u << slot, std::memory_order_acquire) >> slot & 1) continue;
      if (!(used_slots_.load() >> slot & 1)) used_slots_.fetch_or(1u << slot);
      return slot;
    }
    return -1;
  }

  // Gives `size`, or less if the system has no more threads or memory to give. Fewer do the same job.
  int start_workers(int size) {
    if (size <= started_.load()) return size;
    std::lock_guard lock(start_mutex_);
    try {
      for (; started_ < size; ++started_) {
        std::unique_ptr<TaskScratch> scratch(new TaskScratch);
        std::thread([this, rank = started_.load(), scratch = std::move(scratch)] {
          serve(rank, *scratch);
        }).detach();
      }
    } catch (const std::exception&) {
      return started_;
    }
    return size;
  }

  Job* job_that_needs(int rank) {
    for (unsigned slots = used_slots_.load(); slots; slots &= slots - 1) {
      Job& job = jobs_[__builtin_ctz(slots)];
      if (job.needs(rank)) return &job;
    }
    return nullptr;
  }

  [[noreturn]] void serve(int rank, TaskScratch& scratch) {
    platform::undo_openmp_binding();
    const auto is_needed = [&] { return job_that_needs(rank) != nullptr; };
    while (true) {
      const auto spin_deadline = std::chrono::steady_clock::now() + kAwakeTime;
      while (!spin_briefly(is_needed)) {
        if (std::chrono::steady_clock::now() < spin_deadline) continue;
        sleepers_[rank].sleep_unless(is_needed);
        break;
      }
      while (Job* job = job_that_needs(rank)) {
        // A scheduler that saves power may wake a worker on the core of its waker, and leave it there.
        platform::leave_core(job->core());
        job->work(rank, scratch);
      }
    }
  }

  Job jobs_[kMaxCallers];
  Sleeper sleepers_[kMaxThreads];
  alignas(64) std::atomic<unsigned> taken_slots_{0};  // a bit for each job that is running
  alignas(64) std::atomic<unsigned> used_slots_{0};   // and for each that ever has, which idle workers watch
  std::atomic<int> started_{1};
  std::mutex start_mutex_;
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

void Prelude::wait(int64_t count) const {
  while (!spin_briefly([&] { return done_.load(std::memory_order_acquire) == count; })) {
  }
}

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
