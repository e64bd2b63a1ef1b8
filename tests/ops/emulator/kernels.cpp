// The CUDA kernels as host functions for ctypes. Each returns null, or what went wrong.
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

// `numbers` are a layout's, or none.
extern "C" const char* matvec(float* out, const float* x, const void* weight, const void* scales,
                              const int8_t* multipliers, tlu::Format format, const int* numbers, int count,
                              int tokens, int rows, int columns) {
  tlu::Matrix matrix{weight, scales, format, rows, columns, multipliers};
  if (count) {
    matrix.layout = {uint8_t(numbers[0]), uint8_t(std::log2(numbers[1] / 32)), numbers[2] != 0, count > 3};
    std::copy(numbers + 3, numbers + count, matrix.layout.table);
  }
  return error_of([&] { tlu::cuda::matvec({out, x, matrix, tokens}, {}); });
}
