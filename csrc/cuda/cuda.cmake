# Adds the CUDA kernels to the module. TORCH_LM_CUDA, a CMake option or else an environment variable, is
# ON (fail without them), OFF, or AUTO (build them if nvcc works).
if(NOT DEFINED TORCH_LM_CUDA)
  set(TORCH_LM_CUDA "$ENV{TORCH_LM_CUDA}")
endif()
string(TOUPPER "${TORCH_LM_CUDA}" cuda_switch)
if(cuda_switch MATCHES "^(OFF|0)$")
  return()
elseif(NOT cuda_switch MATCHES "^(ON|1|AUTO|)$")
  message(FATAL_ERROR "TORCH_LM_CUDA must be ON, OFF or AUTO, but is ${TORCH_LM_CUDA}")
endif()

macro(give_up_on_cuda reason)
  if(cuda_switch MATCHES "^(ON|1)$")
    message(FATAL_ERROR "TORCH_LM_CUDA is ON, but ${reason}")
  endif()
  message(STATUS "Building without CUDA kernels: ${reason}")
  return()
endmacro()

# Machine code for Ampere, Ada and Hopper. The driver compiles the PTX for any other card from Turing on.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 75-virtual 80-real 90-real)
endif()
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static) # So the module imports where CUDA is not installed.

include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  give_up_on_cuda("no working nvcc was found")
endif()
enable_language(CUDA)

# An nvcc may work and still be too old for these sources, or reject the host compiler's headers.
set(cuda_probe ${CMAKE_CURRENT_BINARY_DIR}/cuda_probe.cu)
file(WRITE ${cuda_probe} "#include \"cuda/launch.cuh\"\n#include \"cuda/matrices.cuh\"\nint main() {}\n")
try_compile(cuda_works ${CMAKE_CURRENT_BINARY_DIR} ${cuda_probe}
            CMAKE_FLAGS -DINCLUDE_DIRECTORIES=${CMAKE_CURRENT_LIST_DIR}/.. OUTPUT_VARIABLE cuda_log)
if(NOT cuda_works)
  give_up_on_cuda("${CMAKE_CUDA_COMPILER} cannot compile them:\n${cuda_log}")
endif()

add_library(tlu_cuda STATIC ${CMAKE_CURRENT_LIST_DIR}/matvec.cu)
target_include_directories(tlu_cuda PUBLIC ${CMAKE_CURRENT_LIST_DIR}/..)
string(REGEX MATCH "^[0-9]+\\.[0-9]+" cuda_version ${CMAKE_CUDA_COMPILER_VERSION})
target_sources(_native PRIVATE ${CMAKE_CURRENT_LIST_DIR}/../python/cuda.cpp)
target_compile_definitions(_native PRIVATE TLU_CUDA_VERSION="${cuda_version}")
target_link_libraries(_native PRIVATE tlu_cuda)
