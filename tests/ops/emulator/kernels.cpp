// The CUDA kernels as host functions for ctypes. Each returns null, or what went wrong.
#include "cuda/buffers.cu"
#include "cuda/matvec.cu"

template <class Call>
const char* error_of(const Call& call) {
  static std::string message;
  try {
    call();
    return nullptr;
  } catch (const std::exception& error) {
    return (message = error.what()).c_str();
  }
}

extern "C" const char* join_rows(std::byte* dst, int64_t rows, int64_t width,
                                 const tlu::RowJoin::Source* sources, int count) {
  return error_of([&] { tlu::cuda::join_rows({dst, rows, width, {sources, sources + count}}, {}); });
}

extern "C" const char* matvec(float* out, const float* x, const void* weight, const void* scales,
                              tlu::Format format, int tokens, int rows, int columns) {
  return error_of([&] { tlu::cuda::matvec({out, x, weight, scales, format, tokens, rows, columns}, {}); });
}
