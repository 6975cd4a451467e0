#include "runtime/cuda/generated/compiler.h"

#include <fmt/format.h>
#include <nvrtc.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <memory>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <vector>

#include "io/cache_folder.h"
#include "io/file.h"
#include "runtime/cuda/generated/source.h"

namespace partita::cuda {
namespace {

// NVRTC has no standard library. These are as much of it as the embedded headers use.
constexpr Header kStandardHeaders[] = {
    {"cstdint", R"(#pragma once
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using int64_t = long long;
using uint64_t = unsigned long long;
)"},
    {"cmath", R"(#pragma once
namespace std {
using ::ceil; using ::cos; using ::erf; using ::exp; using ::fabs; using ::floor; using ::fmod;
using ::isinf; using ::isnan; using ::log; using ::log1p; using ::nearbyint; using ::pow;
using ::sin; using ::sqrt; using ::tanh;
}
)"},
    {"optional", "namespace std { template <typename T> class optional; }\n"},
    {"string_view", "namespace std { class string_view; }\n"},
    // Generated kernels compute on floats alone.
    {"type_traits", R"(#pragma once
namespace std {
template <typename T> constexpr bool is_integral_v = false;
template <bool kIsIntegral, typename Integral, typename Other> using conditional_t = Other;
}
)"}};

std::vector<Header> AllHeaders() {
  std::vector<Header> headers = EmbeddedHeaders();
  headers.insert(headers.end(), std::begin(kStandardHeaders), std::end(kStandardHeaders));
  return headers;
}

void Check(nvrtcResult status, const char* doing, const std::string& details = "") {
  if (status == NVRTC_SUCCESS) return;
  throw std::runtime_error(fmt::format(
      "NVRTC failed while {}: {}; `without=fusion` does without it, except for routed experts and "
      "FP8{}{}",
      doing, nvrtcGetErrorString(status), details.empty() ? "" : "\n", details));
}

// The newest architecture that NVRTC knows and that the GPU can run.
int TargetFor(int capability) {
  int count = 0;
  Check(nvrtcGetNumSupportedArchs(&count), "listing architectures");
  std::vector<int> known(count);
  Check(nvrtcGetSupportedArchs(known.data()), "listing architectures");
  std::erase_if(known, [&](int architecture) { return architecture > capability; });
  return known.empty() ? capability : std::ranges::max(known);
}

std::string OutputOf(nvrtcProgram program, auto* get_size, auto* get) {
  size_t size = 0;
  Check(get_size(program, &size), "giving its output");
  std::string output(size, 0);
  Check(get(program, output.data()), "giving its output");
  return output;
}

// All that decides what compiling gives.
std::string KeyOf(const std::string& source, int capability) {
  int major = 0;
  int minor = 0;
  Check(nvrtcVersion(&major, &minor), "giving its version");
  std::string key = fmt::format("NVRTC {}.{} for {}\n{}", major, minor, capability, source);
  for (const Header& header : AllHeaders()) key += header.text;
  return key;
}

std::string Digest(std::string_view text) {
  return fmt::format("{:016x}", std::hash<std::string_view>()(text));
}

// An entry is its whole key, then the binary's digest, then the binary.
std::optional<std::string> ReadEntry(const std::filesystem::path& path, const std::string& key) {
  std::ifstream file(path, std::ios::binary);
  const std::string entry(std::istreambuf_iterator<char>(file), {});
  const std::string binary = entry.substr(std::min(entry.size(), key.size() + Digest("").size()));
  if (entry != key + Digest(binary) + binary) return std::nullopt;
  return binary;
}

}  // namespace

std::string CompileKernels(const std::string& source, int capability) {
  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const Header& header : AllHeaders()) {
    names.push_back(header.name);
    texts.push_back(header.text);
  }
  nvrtcProgram program = nullptr;
  Check(nvrtcCreateProgram(&program, source.c_str(), "fused.cu", names.size(), texts.data(),
                           names.data()),
        "reading a fused kernel");
  const std::unique_ptr<nvrtcProgram, decltype(&nvrtcDestroyProgram)> owner(&program,
                                                                            nvrtcDestroyProgram);
  const int target = TargetFor(capability);
  const bool native = target == capability;
  const std::string architecture =
      fmt::format("--gpu-architecture={}_{}", native ? "sm" : "compute", target);
  const char* const options[] = {architecture.c_str(), "--std=c++20",
                                 "--device-as-default-execution-space"};
  if (const nvrtcResult status = nvrtcCompileProgram(program, std::size(options), options);
      status != NVRTC_SUCCESS) {
    Check(status, "compiling a fused kernel",
          OutputOf(program, nvrtcGetProgramLogSize, nvrtcGetProgramLog).c_str());
  }
  return native ? OutputOf(program, nvrtcGetCUBINSize, nvrtcGetCUBIN)
                : OutputOf(program, nvrtcGetPTXSize, nvrtcGetPTX);
}

std::string CompileKernelsCached(const std::string& source, int capability,
                                 const std::filesystem::path& folder) {
  if (folder.empty()) return CompileKernels(source, capability);
  const std::string key = KeyOf(source, capability);
  const std::filesystem::path path = folder / Digest(key);
  if (std::optional<std::string> binary = ReadEntry(path, key)) return *std::move(binary);
  std::string binary = CompileKernels(source, capability);
  try {
    std::filesystem::create_directories(folder);
    WriteFileAtomically(path, key + Digest(binary) + binary);
  } catch (const std::runtime_error& error) {
    static std::once_flag warned;
    std::call_once(warned, [&] {
      fmt::print(stderr,
                 "warning: compiled kernels are not kept ({}); set XDG_CACHE_HOME to a folder that "
                 "can be written\n",
                 error.what());
    });
  }
  return binary;
}

std::filesystem::path KernelCacheFolder() {
  const std::filesystem::path cache = CacheFolder();
  return cache.empty() ? cache : cache / "kernels";
}

}  // namespace partita::cuda
