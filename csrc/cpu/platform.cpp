#include "cpu/platform.h"

#if defined(_WIN32)
#include <windows.h>
#else
#include <dlfcn.h>
#include <pthread.h>
#endif
#if defined(__linux__)
#include <sched.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif
#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace tlu::platform {

void after_fork([[maybe_unused]] void (*handler)()) {
#if !defined(_WIN32)
  pthread_atfork(nullptr, nullptr, handler);
#endif
}

#if defined(_WIN32)
namespace {

// torch has Intel's OpenMP there, which lacks GNU's entry points.
template <class Function>
Function* intel_openmp(const char* name) {
  const HMODULE library = GetModuleHandleW(L"libiomp5md.dll");
  return library ? reinterpret_cast<Function*>(GetProcAddress(library, name)) : nullptr;
}

// Its ident_t, which tells a profiler where a parallel region is.
struct Location {
  int32_t fields[4] = {0, 2, 0, 0};
  const char* source = ";unknown;unknown;0;0;;";
};

using Work = void (*)(void*);

void run_work(int32_t*, int32_t*, Work work, void* argument) { work(argument); }

}  // namespace

OpenMpParallel openmp_parallel() {
  static Location location;
  static const auto thread_id = intel_openmp<int32_t(Location*)>("__kmpc_global_thread_num");
  static const auto set_threads = intel_openmp<void(Location*, int32_t, int32_t)>("__kmpc_push_num_threads");
  static const auto fork =
      intel_openmp<void(Location*, int32_t, decltype(&run_work), ...)>("__kmpc_fork_call");
  if (!thread_id || !set_threads || !fork) return nullptr;
  return [](Work work, void* argument, unsigned threads, unsigned) {
    set_threads(&location, thread_id(&location), threads);
    fork(&location, 2, run_work, work, argument);
  };
}
#else
OpenMpParallel openmp_parallel() {
  static const auto parallel = reinterpret_cast<OpenMpParallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  return parallel;
}
#endif

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

#if defined(__linux__)
void undo_openmp_binding() {
  const auto binding = reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "omp_get_proc_bind"));
  const auto places = reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "omp_get_num_places"));
  const auto size_of = reinterpret_cast<int (*)(int)>(dlsym(RTLD_DEFAULT, "omp_get_place_num_procs"));
  const auto cores_of = reinterpret_cast<void (*)(int, int*)>(dlsym(RTLD_DEFAULT, "omp_get_place_proc_ids"));
  if (!binding || !places || !size_of || !cores_of || !binding()) return;
  cpu_set_t allowed;
  CPU_ZERO(&allowed);
  for (int place = 0; place < places() && size_of(place) <= CPU_SETSIZE; ++place) {
    int cores[CPU_SETSIZE];
    cores_of(place, cores);
    for (int i = 0; i < size_of(place); ++i) CPU_SET(cores[i], &allowed);
  }
  sched_setaffinity(0, sizeof allowed, &allowed);  // An empty set is refused, which changes nothing.
}

int current_core() { return sched_getcpu(); }

void leave_core(int core) {
  cpu_set_t allowed;
  if (core < 0 || sched_getcpu() != core || sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
  cpu_set_t others = allowed;
  CPU_CLR(core, &others);
  if (sched_setaffinity(0, sizeof others, &others) == 0) sched_setaffinity(0, sizeof allowed, &allowed);
}

void prefer_huge_pages(void* data, int64_t bytes) {
  constexpr uintptr_t kHugePage = 2 << 20;
  const auto address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = (address + kHugePage - 1) & -kHugePage, end = (address + bytes) & -kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
}
#else
void undo_openmp_binding() {}
int current_core() { return -1; }
void leave_core(int) {}
void prefer_huge_pages(void*, int64_t) {}
#endif

#if defined(__x86_64__)
namespace {

// Not __builtin_cpu_supports, which knows few names, and in a Windows library from Zig finds nothing.
struct Features {
  unsigned a = 0, b = 0, c = 0, d = 0;
  explicit Features(unsigned leaf, unsigned subleaf = 0) { __get_cpuid_count(leaf, subleaf, &a, &b, &c, &d); }
};

bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

// Whether the system saves these registers when it switches threads.
bool saves_registers(unsigned wanted) {
  if (!has_all(Features(1).c, bit_OSXSAVE)) return false;
  unsigned low, high;
  __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return has_all(low, wanted);
}

constexpr unsigned kAvxRegisters = 0x06, kAvx512Registers = 0xe6;
constexpr unsigned kAvxVnni = 1 << 4;  // Older headers lack it.

}  // namespace

bool has_avx2() {
  return saves_registers(kAvxRegisters) && has_all(Features(1).c, bit_AVX | bit_FMA | bit_F16C) &&
         has_all(Features(7).b, bit_AVX2);
}
bool has_avx_vnni() { return has_avx2() && Features(7).a >= 1 && has_all(Features(7, 1).a, kAvxVnni); }
bool has_avx512() {
  return has_avx2() && saves_registers(kAvx512Registers) &&
         has_all(Features(7).b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
}
bool has_avx512_vnni() { return has_avx512() && has_all(Features(7).c, bit_AVX512VNNI); }
bool is_amd() {
  static const bool amd = Features(0).b == signature_AMD_ebx;  // A virtual machine is slow to answer.
  return amd;
}
#else
bool is_amd() { return false; }
bool has_avx2() { return false; }
bool has_avx_vnni() { return false; }
bool has_avx512() { return false; }
bool has_avx512_vnni() { return false; }
#endif

bool has_neon_dot() {
#if defined(__aarch64__) && defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__aarch64__) && defined(__APPLE__)
  return true;
#else
  return false;
#endif
}

bool has_neon_i8mm() {
#if defined(__aarch64__) && defined(__linux__)
  return getauxval(AT_HWCAP2) & 1 << 13;  // HWCAP2_I8MM, which older headers lack
#elif defined(__aarch64__) && defined(__APPLE__)
  int present = 0;
  size_t size = sizeof present;
  return sysctlbyname("hw.optional.arm.FEAT_I8MM", &present, &size, nullptr, 0) == 0 && present;
#else
  return false;
#endif
}

}  // namespace tlu::platform
