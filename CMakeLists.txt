cmake_minimum_required(VERSION 3.20)
project(torch_lm_utils LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

include(csrc/cpu/cpu.cmake)

# scikit-build-core names the component when it builds for the stable ABI. Without it, STABLE_ABI does nothing.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
if(MINGW)
  add_compile_definitions(MS_WIN64=) # Python 3.11's headers define it only for Microsoft's compiler.
endif()
# With a domain of its own, the module shares no nanobind setting with other packages.
nanobind_add_module(_native NOMINSIZE STABLE_ABI NB_DOMAIN torch_lm_utils
                    csrc/python/blocks.cpp csrc/python/converters.cpp csrc/python/decoder.cpp
                    csrc/python/module.cpp csrc/python/operators.cpp csrc/python/sampling.cpp csrc/python/weights.cpp)
target_link_libraries(_native PRIVATE tlu_cpu)
include(csrc/cuda/cuda.cmake)
install(TARGETS _native LIBRARY DESTINATION torch_lm_utils)
