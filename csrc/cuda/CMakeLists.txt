# The CUDA plug-in, built against an installed opreg. setup.py does that if OPREG_CUDA=1.
cmake_minimum_required(VERSION 3.22)
project(opreg_cuda LANGUAGES CXX)

option(OPREG_WERROR "Treat warnings as errors" OFF)
option(OPREG_CUDA_EMULATION "Build a stand-in device with the host compiler, for tests" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_EXTENSIONS OFF)
find_package(opreg CONFIG REQUIRED)

if(NOT OPREG_CUDA_EMULATION)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    # One PTX, assembled for both, and kept for the driver to compile on later GPUs.
    set(CMAKE_CUDA_ARCHITECTURES OFF)
    set(targets "--generate-code=arch=compute_80,code=[sm_80,sm_90,compute_80]")
  endif()
  enable_language(CUDA)
endif()

file(GLOB host CONFIGURE_DEPENDS ops/*.cc)
file(GLOB kernels CONFIGURE_DEPENDS kernels/*.cu)
opreg_add_plugin(opreg_cuda runtime/allocator.cc runtime/backend.cc ${host} ${kernels})
# Ahead of the installed headers, which are copies of these.
target_include_directories(opreg_cuda BEFORE PRIVATE ..)
set(warnings -Wall -Wextra -Wno-unknown-pragmas -Wno-bitwise-conditional-parentheses
    $<$<BOOL:${OPREG_WERROR}>:-Werror>)
target_compile_options(opreg_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-fno-strict-aliasing;${warnings}>")

if(OPREG_CUDA_EMULATION)
  target_sources(opreg_cuda PRIVATE runtime/emulation.cc)
  set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)
  # As one file, which parses the headers once.
  set_target_properties(opreg_cuda PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
else()
  target_sources(opreg_cuda PRIVATE runtime/cuda.cu)
  target_link_libraries(opreg_cuda PRIVATE ${CMAKE_DL_LIBS})
  set_target_properties(opreg_cuda PROPERTIES CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static)
  set(options ${targets} --expt-relaxed-constexpr $<$<BOOL:${OPREG_WERROR}>:-Werror=all-warnings>)
  target_compile_options(opreg_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${options}>")
endif()

install(TARGETS opreg_cuda LIBRARY DESTINATION .)
