find_package(Threads REQUIRED)
add_library(tlu_cpu STATIC ${CMAKE_CURRENT_LIST_DIR}/platform.cpp ${CMAKE_CURRENT_LIST_DIR}/team.cpp)
target_include_directories(tlu_cpu PUBLIC ${CMAKE_CURRENT_LIST_DIR}/..)
target_link_libraries(tlu_cpu PUBLIC Threads::Threads)
