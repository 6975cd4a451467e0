# usage: cmake -DFILE=... -DVERSION=... -P write_version.cmake
include(CMakePackageConfigHelpers)
write_basic_package_version_file("${FILE}"
  VERSION "${VERSION}" COMPATIBILITY AnyNewerVersion ARCH_INDEPENDENT)
