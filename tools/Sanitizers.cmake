# Builds with sanitizers, for tools/sanitize.
set(OPREG_SANITIZE "" CACHE STRING "address (with UBSan) or thread")
set(OPREG_SANITIZE_ONLY "." CACHE STRING "Instrument only the sources whose path matches this")
set(OPREG_PLAIN_BUILD "" CACHE PATH "A finished build that has the other sources' objects")

if(OPREG_SANITIZE)
  set(address_flags -fsanitize=address,undefined,float-cast-overflow
                    -fno-sanitize=null,object-size,vptr)  # Slow to build, and ASan sees the same.
  set(thread_flags -fsanitize=thread)
  set(CMAKE_CXX_FLAGS_RELEASE "-O1 -g1 -fno-omit-frame-pointer -D_GLIBCXX_ASSERTIONS")
  add_compile_options(${${OPREG_SANITIZE}_flags} -w)
  add_link_options(${${OPREG_SANITIZE}_flags})
endif()

# In a list of sources, replaces each that is not to be instrumented by its plain objects.
function(opreg_reuse_plain_objects list)
  set(result)
  foreach(source IN LISTS ${list})
    file(RELATIVE_PATH name ${PROJECT_SOURCE_DIR} ${source})
    if(name MATCHES "${OPREG_SANITIZE_ONLY}")
      list(APPEND result ${source})
    else()
      # The baseline goes first, for the reason that OpregSources.cmake gives.
      set(folders ${OPREG_PLAIN_BUILD}/CMakeFiles)
      file(GLOB baseline ${folders}/*_Baseline.dir/${name}.o)
      file(GLOB objects ${folders}/*.dir/${name}.o)
      list(APPEND result ${baseline} ${objects})
    endif()
  endforeach()
  list(REMOVE_DUPLICATES result)
  set(${list} ${result} PARENT_SCOPE)
endfunction()
