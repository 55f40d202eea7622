cmake_minimum_required(VERSION 3.20)
project(layer CXX)

# The example calls the driver and NCCL itself, to make its stream and its communicator.
set(GPU_LIBRARIES "cuda;nccl" CACHE STRING "The driver and NCCL, or liblaneway_emulator.so")

find_package(Laneway REQUIRED)
add_executable(layer layer.cc)
target_compile_features(layer PRIVATE cxx_std_20)
target_link_libraries(layer PRIVATE Laneway::nccl_ep ${GPU_LIBRARIES})
