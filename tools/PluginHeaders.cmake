# cmake -DROOT=repository -DOUT=folder -P PluginHeaders.cmake
#
# Copies the headers that plug-ins need to OUT/include/opreg, and derives the ABI number from them.
# Only abi.h, which libopreg does not include, and abi.cc hold the number, so that a change to it
# recompiles nothing else.
cmake_minimum_required(VERSION 3.22)

function(headers_included_by file result)
  set(pattern "^#include [<\"](opreg/)?((core|kernels|ops)/[^>\"]+).*")
  file(STRINGS ${file} lines REGEX "${pattern}")
  list(TRANSFORM lines REPLACE "${pattern}" "\\2")
  set(${result} ${lines} PARENT_SCOPE)
endfunction()

# What the docs name, and what the project's own plug-ins include.
set(wanted core/operator.h core/procedure.h core/savable.h core/traits.h core/vec.h
           core/workspace.h)
file(GLOB_RECURSE plugin_files ${ROOT}/csrc/cuda/* ${ROOT}/examples/custom_operator/src/*)
foreach(file IN LISTS plugin_files)
  headers_included_by(${file} included)
  list(APPEND wanted ${included})
endforeach()

set(headers)
while(wanted)
  list(POP_BACK wanted header)
  if(NOT header IN_LIST headers)
    list(APPEND headers ${header})
    headers_included_by(${ROOT}/csrc/${header} included)
    list(APPEND wanted ${included})
  endif()
endwhile()
list(SORT headers)

file(REMOVE_RECURSE ${OUT}/include)
foreach(header IN LISTS headers)
  cmake_path(GET header PARENT_PATH folder)
  file(COPY ${ROOT}/csrc/${header} DESTINATION ${OUT}/include/opreg/${folder})
  file(SHA256 ${ROOT}/csrc/${header} digest)
  string(SHA256 abi "${abi}${digest}")
endforeach()
string(SUBSTRING ${abi} 0 12 abi)

file(CONFIGURE OUTPUT ${OUT}/include/opreg/abi.h CONTENT [[
// Generated. The number is a hash of the headers beside this one. A plug-in that was built with
// other headers asks for a symbol that libopreg lacks, and so fails to load before any of it runs.
#pragma once

namespace opreg::abi_@abi@ {
bool matches();
static const bool checked __attribute__((unused)) = matches();
}
]])
file(WRITE ${OUT}/abi.cc "namespace opreg::abi_${abi} { bool matches() { return true; } }\n")
