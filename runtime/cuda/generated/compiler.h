#pragma once

#include <filesystem>
#include <string>

namespace partita::cuda {

// Compiles generated source for a GPU of this compute capability, such as 90: to a cubin, or to PTX
// if the GPU is newer than NVRTC. Throws std::runtime_error with NVRTC's log.
std::string CompileKernels(const std::string& source, int capability);

// The same, by way of a folder of earlier results, which any number of processes may share. A
// damaged entry is compiled again. If the folder cannot be written, it says so on standard error.
std::string CompileKernelsCached(const std::string& source, int capability,
                                 const std::filesystem::path& folder);

// Under $XDG_CACHE_HOME, else under ~/.cache. Empty, for no cache, if neither is set.
std::filesystem::path KernelCacheFolder();

}  // namespace partita::cuda
