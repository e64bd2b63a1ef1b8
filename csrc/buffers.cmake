target_sources(_native PRIVATE csrc/binding/buffers.cpp)
