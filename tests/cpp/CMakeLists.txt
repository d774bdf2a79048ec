include(GoogleTest)
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
list(APPEND sources ../released/0.2/cpp_api.cpp)
# The crash tests spend their time in these, which use no GoogleTest and so are worth optimizing.
set(simulation explorer hooked_file_system promises simulated_crash simulated_disk
  simulated_machine simulated_programs stories story)
list(TRANSFORM simulation REPLACE ".+" "${CMAKE_CURRENT_SOURCE_DIR}/\\0.cpp")
list(REMOVE_ITEM sources ${simulation})
if(WAYPOST_SANITIZE STREQUAL "thread")  # These start no thread, so they can show no race.
  list(FILTER sources EXCLUDE REGEX "/(crash|machines|sabotage)_test.cpp$")
endif()
add_library(waypost_simulation OBJECT ${simulation})
waypost_internal(waypost_simulation)
target_link_libraries(waypost_simulation PRIVATE waypost)

add_executable(waypost_tests ${sources})
waypost_internal(waypost_tests)
target_compile_definitions(waypost_tests PRIVATE WAYPOST_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_link_libraries(waypost_tests PRIVATE waypost_simulation waypost ZLIB::ZLIB GTest::gtest_main)
# Optimizing GoogleTest's macros takes much longer than running the tests does.
target_compile_options(waypost_tests PRIVATE -O0)
gtest_discover_tests(waypost_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)
