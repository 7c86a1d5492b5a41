# Builds with sanitizers, for tools/sanitize.
set(OPREG_SANITIZE "" CACHE STRING "address (with UBSan) or thread")

if(OPREG_SANITIZE)
  set(address_flags -fsanitize=address,undefined,float-cast-overflow
                    -fno-sanitize=null,object-size,vptr)  # Slow to build, and ASan sees the same.
  set(thread_flags -fsanitize=thread)
  set(CMAKE_CXX_FLAGS_RELEASE "-O1 -g1 -fno-omit-frame-pointer -D_GLIBCXX_ASSERTIONS")
  add_compile_options(${${OPREG_SANITIZE}_flags} -w)
  add_link_options(${${OPREG_SANITIZE}_flags})
endif()
