cmake_minimum_required(VERSION 3.22)
project(opreg_example LANGUAGES CXX)

find_package(opreg REQUIRED)
opreg_add_plugin(example src/example/squareplus.cc src/example/lion.cc src/example/simd/lion.cc)
set_target_properties(example PROPERTIES SUFFIX ".so")
install(TARGETS example DESTINATION .)
