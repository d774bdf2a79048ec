cmake_minimum_required(VERSION 3.22)
project(waypost VERSION 0.2.0 LANGUAGES CXX)

option(WAYPOST_CLI "Build the waypost command" ON)
option(WAYPOST_PYTHON "Build the Python extension" OFF)
option(WAYPOST_TESTS "Build the C++ tests" OFF)
option(WAYPOST_FUZZ "Build the fuzzers, which needs clang" OFF)
option(WAYPOST_WERROR "Treat warnings as errors" OFF)
set(WAYPOST_SANITIZE "" CACHE STRING "Sanitizers, as for -fsanitize")

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "Waypost supports Linux only.")
endif()
if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
if(WAYPOST_SANITIZE)
  add_compile_options(-fsanitize=${WAYPOST_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${WAYPOST_SANITIZE})
endif()
if(WAYPOST_FUZZ)
  add_compile_options(-fsanitize=fuzzer-no-link)
endif()

include(GNUInstallDirs)
include(cmake/Dependencies.cmake)

# Gives one of our own targets the private headers and the warnings.
function(waypost_internal target)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(${target} PRIVATE $<BUILD_INTERFACE:fmt::fmt-header-only>)
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wshadow -Wconversion
                                           $<$<BOOL:${WAYPOST_WERROR}>:-Werror>)
  # With CMAKE_UNITY_BUILD, each folder is compiled as one file, which is several times quicker.
  # A layer under src/ includes its subfolders.
  set_target_properties(${target} PROPERTIES UNITY_BUILD_MODE GROUP)
  get_target_property(files ${target} SOURCES)
  foreach(file IN LISTS files)
    cmake_path(ABSOLUTE_PATH file)
    cmake_path(GET file PARENT_PATH folder)
    cmake_path(RELATIVE_PATH folder BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
    string(REGEX REPLACE "^(src/[^/]+)/.*" "\\1" folder ${folder})
    cmake_path(GET folder FILENAME group)
    set_source_files_properties(${file} PROPERTIES UNITY_GROUP ${group})
  endforeach()
  # When optimizing, GCC 12 reports impossible faults inside std::string and std::vector,
  # and it takes the files of a unity build for headers. GCC 14 misses that Value::release clears
  # its pointer to a local variable.
  target_compile_options(${target} PRIVATE
    "$<$<CXX_COMPILER_ID:GNU>:-Wno-restrict;-Wno-subobject-linkage;-Wno-maybe-uninitialized;-Wno-dangling-pointer>")
endfunction()

file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS src/*.cpp)
add_library(waypost STATIC ${core_sources})
add_library(waypost::waypost ALIAS waypost)
waypost_internal(waypost)
target_compile_features(waypost PUBLIC cxx_std_20)
target_compile_definitions(waypost PRIVATE WAYPOST_VERSION="${PROJECT_VERSION}")
target_include_directories(waypost PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                          $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
# Once installed, cmake/waypostConfig.cmake.in supplies zlib and libdeflate.
target_link_libraries(waypost PRIVATE Threads::Threads $<BUILD_INTERFACE:ZLIB::ZLIB>
                                      $<BUILD_INTERFACE:waypost::deflate>
                                      $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
if(NOT SKBUILD)
  include(cmake/Install.cmake)
endif()

if(WAYPOST_CLI)
  add_subdirectory(cli)
endif()
if(WAYPOST_PYTHON)
  add_subdirectory(python/bindings)
endif()
if(WAYPOST_FUZZ)
  add_subdirectory(tests/fuzz)
endif()
if(WAYPOST_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
