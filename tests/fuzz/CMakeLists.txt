# The parsers need only the lowest layers, and instrumented code is slow to compile.
set(layers ${core_sources})
list(FILTER layers INCLUDE REGEX "/src/(value|io|format)/")
add_library(fuzzed_core STATIC ${layers} exercise.cpp)
waypost_internal(fuzzed_core)
target_compile_features(fuzzed_core PUBLIC cxx_std_20)
target_include_directories(fuzzed_core PUBLIC ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(fuzzed_core PRIVATE Threads::Threads ZLIB::ZLIB waypost::deflate
                                          nlohmann_json::nlohmann_json)

foreach(parser pickle file)
  add_executable(fuzz_${parser} fuzz_${parser}.cpp)
  waypost_internal(fuzz_${parser})
  target_link_libraries(fuzz_${parser} PRIVATE fuzzed_core)
  target_link_options(fuzz_${parser} PRIVATE -fsanitize=fuzzer)
endforeach()
