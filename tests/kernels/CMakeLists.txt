# The CPU kernels' test, which needs neither Python nor torch. See test-kernels and test-emulated in the Makefile.
cmake_minimum_required(VERSION 3.20)
project(kernel_test LANGUAGES CXX)

set(SANITIZE "" CACHE STRING "address (with undefined behaviour), thread, or nothing")
option(EMULATE_AVX512 "Also test the AVX-512 kernels through SIMDe" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
# Instrumented or emulated tiles are slow to compile once they are unrolled, which -Og does not do.
if(SANITIZE)
  if(SANITIZE STREQUAL "address")
    set(SANITIZE address,undefined)
  endif()
  add_compile_options(-Og -g1 -fsanitize=${SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${SANITIZE})
elseif(EMULATE_AVX512)
  add_compile_options(-Og)
else()
  set(CMAKE_BUILD_TYPE Release)
endif()

include(../../csrc/cpu/cpu.cmake)
add_executable(kernel_test main.cpp data.cpp attention.cpp causal_attention.cpp products.cpp rows.cpp
               sampling.cpp steps.cpp threads.cpp)
target_link_libraries(kernel_test PRIVATE tlu_cpu)
enable_testing()

if(EMULATE_AVX512)
  set(simde -I${CMAKE_CURRENT_SOURCE_DIR}/simde -Wno-psabi)
  add_instruction_set(avx512_simde avx512.h ${simde})
  add_instruction_set(avx512_vnni_simde avx512.h ${simde} -DTLU_DOT_PRODUCT)
  target_compile_definitions(kernel_test PRIVATE TLU_EMULATE)
endif()

# Runs the test on an emulated processor, on which `fastest` must be the set that is chosen.
function(add_processor cpu fastest)
  add_test(NAME ${cpu} COMMAND qemu-${CMAKE_SYSTEM_PROCESSOR} -cpu ${cpu} $<TARGET_FILE:kernel_test> ${fastest})
endfunction()

if(NOT CMAKE_CROSSCOMPILING)
  add_test(NAME kernels COMMAND kernel_test)
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
  add_processor(cortex-a53 neon)
  add_processor(cortex-a76 neon_dot)
  add_processor(max neon_i8mm)
else()
  add_processor(Nehalem portable)
  add_processor(Haswell avx2)
endif()
if(CMAKE_CROSSCOMPILING)
  target_link_options(kernel_test PRIVATE -static)
endif()

get_directory_property(targets BUILDSYSTEM_TARGETS)
foreach(target IN LISTS targets)
  get_target_property(type ${target} TYPE)
  if(type STREQUAL "OBJECT_LIBRARY")
    add_test(NAME ${target}_shares_no_code
             COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DOBJECT=$<TARGET_OBJECTS:${target}>
                     -P ${CMAKE_CURRENT_SOURCE_DIR}/shared_code.cmake)
  endif()
endforeach()
