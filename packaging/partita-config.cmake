# Defines the target partita::partita.
if(TARGET partita::partita)
  return()
endif()

include(CMakeFindDependencyMacro)
find_dependency(Threads)

get_filename_component(_partita_top "${CMAKE_CURRENT_LIST_DIR}" REALPATH)
get_filename_component(_partita_top "${_partita_top}/../../.." ABSOLUTE)
# The headers call fmt and MPI, and the library needs a newer libstdc++ than many compilers have.
file(GLOB _partita_needs
  "${_partita_top}/lib/libfmt.so.*"
  "${_partita_top}/lib/libmpi.so.*"
  "${_partita_top}/lib/libstdc++.so.*")

add_library(partita::partita SHARED IMPORTED)
set_target_properties(partita::partita PROPERTIES
  IMPORTED_LOCATION "${_partita_top}/lib/libpartita.so"
  IMPORTED_SONAME libpartita.so
  INTERFACE_COMPILE_DEFINITIONS OMPI_SKIP_MPICXX
  INTERFACE_COMPILE_FEATURES cxx_std_20
  INTERFACE_INCLUDE_DIRECTORIES "${_partita_top}/include/partita"
  INTERFACE_LINK_LIBRARIES "${_partita_needs};Threads::Threads")

unset(_partita_needs)
unset(_partita_top)
