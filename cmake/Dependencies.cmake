# Each library comes from the system if it is installed, and otherwise from a download
# that is pinned by its hash.
include(FetchContent)
option(WAYPOST_DOWNLOAD "Download the libraries that are not installed" ON)

# A function keeps the policies that were set when it was defined.
if(POLICY CMP0135)
  cmake_policy(SET CMP0135 NEW)
endif()

function(waypost_download name url sha256)
  set(archive ${PROJECT_BINARY_DIR}/downloads/${name}.tar.gz)
  if(WAYPOST_DOWNLOAD AND NOT EXISTS ${archive})
    message(STATUS "${name} is not installed; downloading ${url}")
    file(DOWNLOAD ${url} ${archive}.part STATUS status TLS_VERIFY ON INACTIVITY_TIMEOUT 30)
    list(GET status 0 code)
    if(code EQUAL 0)
      file(RENAME ${archive}.part ${archive})
    endif()
  endif()
  if(NOT EXISTS ${archive})
    message(FATAL_ERROR
      "${name} is not installed and could not be downloaded. On Debian or Ubuntu, run:\n"
      "  sudo apt-get install zlib1g-dev libdeflate-dev libfmt-dev nlohmann-json3-dev libcli11-dev libgtest-dev")
  endif()
  # Populated without add_subdirectory, so that their install rules stay out of ours.
  FetchContent_Declare(${name} URL ${archive} URL_HASH SHA256=${sha256} SOURCE_SUBDIR none)
  FetchContent_MakeAvailable(${name})
  add_subdirectory(${${name}_SOURCE_DIR} ${${name}_BINARY_DIR} EXCLUDE_FROM_ALL)
endfunction()

find_package(Threads REQUIRED)

find_package(ZLIB QUIET)
if(NOT TARGET ZLIB::ZLIB)
  set(ZLIB_BUILD_EXAMPLES OFF)
  waypost_download(zlib https://github.com/madler/zlib/archive/refs/tags/v1.3.1.tar.gz
                   17e88863f3600672ab49182f217281b6fc4d3c762bde361935e436a95214d05c)
  add_library(ZLIB::ZLIB ALIAS zlibstatic)
endif()

# A wheel carries libdeflate inside it, since few systems have one. An archive that was not compiled
# for use in a shared library is passed over.
if(SKBUILD)
  include(CheckCXXSourceCompiles)
  find_library(deflate_archive libdeflate.a NO_CACHE)
  if(deflate_archive)
    set(CMAKE_REQUIRED_FLAGS "-fPIC -shared")
    set(CMAKE_REQUIRED_LIBRARIES ${deflate_archive})
    check_cxx_source_compiles(
      "#include <libdeflate.h>\nint main() { return libdeflate_crc32(0, 0, 0); }" deflate_archive_fits)
    unset(CMAKE_REQUIRED_FLAGS)
    unset(CMAKE_REQUIRED_LIBRARIES)
  endif()
  if(deflate_archive_fits)
    set(WAYPOST_DEFLATE_LIBRARY ${deflate_archive})
  endif()
endif()
include(${CMAKE_CURRENT_LIST_DIR}/FindDeflate.cmake)
if(NOT TARGET waypost::deflate)
  set(LIBDEFLATE_BUILD_SHARED_LIB OFF)
  set(LIBDEFLATE_BUILD_GZIP OFF)
  waypost_download(libdeflate https://github.com/ebiggers/libdeflate/archive/refs/tags/v1.24.tar.gz
                   ad8d3723d0065c4723ab738be9723f2ff1cb0f1571e8bfcf0301ff9661f475e8)
  add_library(waypost::deflate ALIAS libdeflate_static)
endif()

find_package(fmt 8 QUIET)
if(NOT TARGET fmt::fmt-header-only)
  waypost_download(fmt https://github.com/fmtlib/fmt/archive/refs/tags/10.2.1.tar.gz
                   1250e4cc58bf06ee631567523f48848dc4596133e163f02615c97f78bab6c811)
endif()

find_package(nlohmann_json 3.10 QUIET)
if(NOT TARGET nlohmann_json::nlohmann_json)
  waypost_download(json https://github.com/nlohmann/json/archive/refs/tags/v3.11.3.tar.gz
                   0d8ef5af7f9794e3263480193c491549b2ba6cc74bb018906202ada498a79406)
endif()

if(WAYPOST_CLI)
  find_package(CLI11 2.1 QUIET)
  if(NOT TARGET CLI11::CLI11)
    waypost_download(cli11 https://github.com/CLIUtils/CLI11/archive/refs/tags/v2.4.2.tar.gz
                     f2d893a65c3b1324c50d4e682c0cdc021dd0477ae2c048544f39eed6654b699a)
  endif()
endif()

if(WAYPOST_TESTS)
  find_package(GTest QUIET)
  if(NOT TARGET GTest::gtest_main)
    waypost_download(googletest https://github.com/google/googletest/archive/refs/tags/v1.14.0.tar.gz
                     8ad598c73ad796e0d8280b082cebd82a630d73e73cd3c70057938a6501bba5d7)
  endif()
endif()
