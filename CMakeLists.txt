# setup.py drives this. It builds libopreg, which plug-ins link to, and the Python extension.
cmake_minimum_required(VERSION 3.22)
project(opreg LANGUAGES CXX)

option(OPREG_WERROR "Treat warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2")
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options(-Wall -Wextra -fno-math-errno $<$<BOOL:${OPREG_WERROR}>:-Werror>)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # At -O2, GCC leaves scalar any loop whose length it does not know.
  add_compile_options(-ftree-vectorize -fvect-cost-model=dynamic -fno-semantic-interposition)
elseif(CMAKE_CXX_COMPILER_ID MATCHES "Clang")
  # `a & b ? x : y` is how vector masks are combined.
  add_compile_options(-Wno-bitwise-conditional-parentheses)
endif()

find_program(CCACHE ccache)
if(CCACHE AND NOT DEFINED CMAKE_CXX_COMPILER_LAUNCHER)
  # ccache skips whatever uses a precompiled header, unless it has these.
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_SLOPPINESS=pch_defines,time_macros ${CCACHE})
  if(CMAKE_CXX_COMPILER_ID MATCHES "Clang")
    add_compile_options("SHELL:-Xclang -fno-pch-timestamp")
  endif()
endif()

include(tools/ReusedObjects.cmake)
include(tools/Sanitizers.cmake)
include(cmake/OpregSources.cmake)
find_package(Threads REQUIRED)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS csrc/core/*.cc csrc/kernels/*.cc csrc/ops/*.cc)
opreg_reuse_objects(sources)
add_library(opreg SHARED)
target_include_directories(opreg PUBLIC csrc)
target_link_libraries(opreg PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
target_precompile_headers(opreg PRIVATE csrc/core/operator.h)
opreg_target_sources(opreg ${sources})

set(plugin ${PROJECT_BINARY_DIR}/plugin)
file(GLOB_RECURSE plugin_inputs CONFIGURE_DEPENDS
     csrc/*.h csrc/cuda/* examples/custom_operator/src/*)
add_custom_command(
  OUTPUT ${plugin}/abi.cc
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} -DOUT=${plugin}
          -P ${PROJECT_SOURCE_DIR}/tools/PluginHeaders.cmake
  DEPENDS tools/PluginHeaders.cmake ${plugin_inputs})
target_sources(opreg PRIVATE ${plugin}/abi.cc)

file(GLOB bindings CONFIGURE_DEPENDS csrc/python/*.cc)
opreg_reuse_objects(bindings)
Python_add_library(_native MODULE WITH_SOABI ${bindings})
target_include_directories(_native SYSTEM PRIVATE ${PYBIND11_INCLUDE_DIR})
target_link_libraries(_native PRIVATE opreg)
set_target_properties(_native PROPERTIES CXX_VISIBILITY_PRESET hidden LINKER_LANGUAGE CXX
                      INSTALL_RPATH "$<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>")
if(CMAKE_CXX_COMPILER_ID MATCHES "Clang")
  # libc++ compares types by address, so a hidden copy of opreg::Error would not catch libopreg's.
  # This leaves types visible, and all else hidden.
  target_compile_options(_native PRIVATE -fvisibility-ms-compat)
endif()

install(TARGETS opreg _native LIBRARY DESTINATION .)
install(CODE [[file(REMOVE_RECURSE "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/include/opreg")]])
install(DIRECTORY ${plugin}/include DESTINATION .)
install(DIRECTORY cmake/ DESTINATION cmake)
