# opreg_target_sources(TARGET SOURCE...)
#
# Adds sources to a library. Those in a folder named `simd` are built once per instruction set.
# The sets that only add a dot product of bytes take just the files named `dot_*.cc`.
function(opreg_target_sources target)
  set(plain ${ARGN})
  set(simd ${ARGN})
  list(FILTER plain EXCLUDE REGEX "(^|/)simd/[^/]*\\.cc$")
  list(FILTER simd INCLUDE REGEX "(^|/)simd/[^/]*\\.cc$")
  target_sources(${target} PRIVATE ${plain})
  if(NOT simd)
    return()
  endif()

  # Oldest first: should an inline function be emitted for several, the linker keeps the first.
  set(isas Baseline)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    list(APPEND isas Avx2 Avx512)
    set(dot_isa Avx512Vnni)
  elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
    list(APPEND isas Neon)
    set(dot_isa NeonDot)
  endif()
  set(dot ${simd})
  list(FILTER dot INCLUDE REGEX "simd/dot_[^/]*$")
  if(dot)
    list(APPEND isas ${dot_isa})
  endif()
  # The few CPUs that have AVX2 and no PREFETCHW ignore it.
  set(Avx2_flags -mavx2 -mfma -mf16c -mprfchw)
  set(Avx512_flags ${Avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  set(Avx512Vnni_flags ${Avx512_flags} -mavx512vnni)
  set(Neon_flags -DOPREG_ISA_NEON)
  set(NeonDot_flags ${Neon_flags} -march=armv8.2-a+dotprod)
  # With `fast`, Clang may fuse a loop's tail in another way than its body. GCC 12 has no `on`.
  set(contract $<IF:$<CXX_COMPILER_ID:GNU>,fast,on>)

  foreach(isa IN LISTS isas)
    set(part ${target}_${isa})
    if(isa STREQUAL "${dot_isa}")
      add_library(${part} OBJECT ${dot})
    else()
      add_library(${part} OBJECT ${simd})
    endif()
    set_target_properties(${part} PROPERTIES POSITION_INDEPENDENT_CODE ON)
    target_compile_features(${part} PRIVATE cxx_std_17)
    target_include_directories(${part} PRIVATE $<TARGET_PROPERTY:${target},INCLUDE_DIRECTORIES>)
    target_compile_definitions(${part} PRIVATE OPREG_ISA=${isa}
                               $<TARGET_PROPERTY:${target},COMPILE_DEFINITIONS>)
    target_compile_options(${part} PRIVATE $<TARGET_PROPERTY:${target},COMPILE_OPTIONS>
                           ${${isa}_flags} -fno-math-errno -ffp-contract=${contract} -Wno-psabi)
    target_sources(${target} PRIVATE $<TARGET_OBJECTS:${part}>)
  endforeach()
endfunction()
