# find_package(opreg), with opreg_DIR set to what `opreg.get_cmake_dir()` returns.
#
#   opreg_add_plugin(NAME SOURCE...)   a library for `opreg.load_library`
#   opreg::opreg                       the library and its headers
include("${CMAKE_CURRENT_LIST_DIR}/OpregSources.cmake")

if(NOT TARGET opreg::opreg)
  get_filename_component(_opreg_package "${CMAKE_CURRENT_LIST_DIR}" DIRECTORY)
  add_library(opreg::opreg SHARED IMPORTED)
  # Plug-ins write <opreg/core/operator.h>; the headers name each other without that prefix.
  set_target_properties(opreg::opreg PROPERTIES
    IMPORTED_LOCATION "${_opreg_package}/libopreg${CMAKE_SHARED_LIBRARY_SUFFIX}"
    INTERFACE_INCLUDE_DIRECTORIES "${_opreg_package}/include;${_opreg_package}/include/opreg"
    INTERFACE_COMPILE_FEATURES cxx_std_17)
endif()

function(opreg_add_plugin name)
  add_library(${name} MODULE)
  target_link_libraries(${name} PRIVATE opreg::opreg)
  # libopreg is loaded before any plug-in is, so the plug-in needs no path to it.
  set_target_properties(${name} PROPERTIES SKIP_BUILD_RPATH ON VISIBILITY_INLINES_HIDDEN ON)
  opreg_target_sources(${name} ${ARGN})
endfunction()
