target_sources(_native PRIVATE csrc/binding/buffers.cpp csrc/cpu/buffers.cpp)
