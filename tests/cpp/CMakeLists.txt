include(GoogleTest)
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(waypost_tests ${sources})
waypost_internal(waypost_tests)
target_link_libraries(waypost_tests PRIVATE waypost ZLIB::ZLIB GTest::gtest_main)
# Optimizing GoogleTest's macros takes much longer than running the tests does.
target_compile_options(waypost_tests PRIVATE -O0)
gtest_discover_tests(waypost_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)
