# The library tlu_cpu: the CPU kernels, with no dependence on Python or torch.
find_package(Threads REQUIRED)
set(cpu ${CMAKE_CURRENT_LIST_DIR})
set(sources attention batch buffers convolution decoder delta_rule dense experts instruction_sets platform
            projector team)
list(TRANSFORM sources REPLACE ".+" "${cpu}/\\0.cpp")
add_library(tlu_cpu STATIC ${sources})
target_include_directories(tlu_cpu PUBLIC ${cpu}/..)
target_link_libraries(tlu_cpu PUBLIC Threads::Threads)

# Only these objects get flags for a wider instruction set. Contraction is off so that every tile rounds alike.
function(add_instruction_set name header)
  add_library(tlu_${name} OBJECT ${cpu}/kernels.cpp)
  target_include_directories(tlu_${name} PRIVATE ${cpu}/..)
  target_compile_definitions(tlu_${name} PRIVATE TLU_SET=${name} TLU_SIMD_HEADER="cpu/simd/${header}")
  target_compile_options(tlu_${name} PRIVATE -ffp-contract=off -fno-math-errno ${ARGN})
  # GCC would compute all of a group's integer products before it adds any, and spill them to the stack.
  target_compile_options(tlu_${name} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-tree-reassoc -fno-tree-ter>)
  target_sources(tlu_cpu PRIVATE $<TARGET_OBJECTS:tlu_${name}>)
endfunction()

add_instruction_set(portable portable.h)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_instruction_set(avx2 avx2.h ${avx2})
  add_instruction_set(avx512 avx512.h ${avx512})
  add_instruction_set(avx512_vnni avx512.h ${avx512} -mavx512vnni -DTLU_DOT_PRODUCT)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64|ARM64")
  add_instruction_set(neon neon.h)
  add_instruction_set(neon_dot neon.h -march=armv8.2-a+dotprod -DTLU_DOT_PRODUCT)
endif()
