cmake_minimum_required(VERSION 3.22)
project(waypost_libtorch_example LANGUAGES CXX)

set(PYTHON_TORCH "" CACHE PATH "The folder of Python's torch package, to use its LibTorch on the CPU")

find_package(waypost REQUIRED)

add_library(libtorch INTERFACE)
if(PYTHON_TORCH)
  # In a CUDA build of torch, find_package(Torch) fails without the CUDA toolkit.
  target_include_directories(libtorch SYSTEM INTERFACE
    ${PYTHON_TORCH}/include ${PYTHON_TORCH}/include/torch/csrc/api/include)
  target_link_libraries(libtorch INTERFACE
    ${PYTHON_TORCH}/lib/libtorch_cpu.so ${PYTHON_TORCH}/lib/libc10.so)
else()
  find_package(Torch REQUIRED)
  target_link_libraries(libtorch INTERFACE ${TORCH_LIBRARIES})
endif()

add_executable(train train.cpp)
target_link_libraries(train PRIVATE waypost::waypost libtorch)
