# Links the objects of a finished build in place of compiling them again. It is for checks, such as
# those under sanitizers or on another Python, and not for anything that is handed out.
set(OPREG_REUSE_BUILD "" CACHE PATH "A finished build of the same sources")
set(OPREG_COMPILE_ONLY "." CACHE STRING "Matches the paths of the sources that are not reused")

# In a list of sources, replaces each that is not to be compiled by its objects.
function(opreg_reuse_objects list)
  set(result)
  foreach(source IN LISTS ${list})
    file(RELATIVE_PATH name ${PROJECT_SOURCE_DIR} ${source})
    if(name MATCHES "${OPREG_COMPILE_ONLY}")
      list(APPEND result ${source})
    else()
      # The baseline goes first, for the reason that OpregSources.cmake gives.
      set(folders ${OPREG_REUSE_BUILD}/CMakeFiles)
      file(GLOB baseline ${folders}/*_Baseline.dir/${name}.o)
      file(GLOB objects ${folders}/*.dir/${name}.o)
      if(NOT objects)
        message(FATAL_ERROR "${OPREG_REUSE_BUILD} has no object of ${name}")
      endif()
      list(APPEND result ${baseline} ${objects})
    endif()
  endforeach()
  list(REMOVE_DUPLICATES result)
  set(${list} ${result} PARENT_SCOPE)
endfunction()
