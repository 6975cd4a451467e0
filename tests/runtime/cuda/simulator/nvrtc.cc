// Stands in for NVRTC and for the runtime's libraries of kernels. The host's compiler turns the
// source into a shared object, whose kernels run on the simulated threads.

#include <dlfcn.h>
#include <nvrtc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <map>
#include <string>

#include "graph/array.h"
#include "runtime/cuda/generated/arguments.h"
#include "tests/runtime/cuda/simulator/threads.h"

namespace partita::simulator {

extern const char* const kHostCompiler;

namespace {

// What the compiled source calls, in this order.
struct Services {
  unsigned (*thread)() = [] { return threadIdx.x; };
  unsigned (*block)() = [] { return blockIdx.x; };
  unsigned (*blocks)() = [] { return gridDim.x; };
  void (*sync)() = SyncBlock;
  float (*shuffle)(unsigned, float, int) = Shuffle<float>;
  void (*convert)(const void*, DType, void*, DType, int64_t) = ConvertElements;
};

static_assert(DType::kFloat16 == DType{0} && DType::kBFloat16 == DType{1} &&
              DType::kFloat32 == DType{2});

constexpr const char* kBuiltIns = R"(
struct Services {
  unsigned (*thread)();
  unsigned (*block)();
  unsigned (*blocks)();
  void (*sync)();
  float (*shuffle)(unsigned, float, int);
  void (*convert)(const void*, unsigned char, void*, unsigned char, long long);
} services;
struct Place { unsigned x; };
#define threadIdx Place{services.thread()}
#define blockIdx Place{services.block()}
#define gridDim Place{services.blocks()}
#define __syncthreads services.sync
#define __shfl_xor_sync services.shuffle
#define __device__
#define __global__
#define __shared__ static __thread
#define __launch_bounds__(...)
#define __uint_as_float(bits) __builtin_bit_cast(float, bits)
template <typename To, int kFrom, int kTo>
To Convert(auto x) { To y; services.convert(&x, kFrom, &y, kTo, 1); return y; }
#define FromFloat16 Convert<float, 0, 2>
#define ToFloat16 Convert<unsigned short, 2, 0>
#define ToBFloat16 Convert<unsigned short, 2, 1>
#define MATH(name) inline float name(auto... x) { return __builtin_##name##f(x...); }
MATH(ceil) MATH(cos) MATH(erf) MATH(exp) MATH(fabs) MATH(floor) MATH(fmod) MATH(log) MATH(log1p)
MATH(nearbyint) MATH(pow) MATH(sin) MATH(sqrt) MATH(tanh)
inline bool isinf(float x) { return __builtin_isinf(x); }
inline bool isnan(float x) { return __builtin_isnan(x); }
)";

// The results of the stand-in must stay out of the user's cache.
const char* const kScratch = std::getenv("TEST_TMPDIR");
const bool kCacheMoved = kScratch != nullptr && setenv("XDG_CACHE_HOME", kScratch, 1) == 0;

std::string ReadAll(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

nvrtcResult Give(const std::string& text, char* target) {
  text.copy(target, text.size());
  return NVRTC_SUCCESS;
}

nvrtcResult GiveSize(const std::string& text, size_t* size) {
  *size = text.size();
  return NVRTC_SUCCESS;
}

}  // namespace
}  // namespace partita::simulator

using namespace partita::simulator;  // NOLINT(google-build-using-namespace)

struct _nvrtcProgram {
  std::map<std::string, std::string> files;
  std::string log;
  std::string binary;  // Its size, then the shared object.
};

struct CUlib_st {
  int file = -1;
  void* handle = nullptr;
};

const char* nvrtcGetErrorString(nvrtcResult result) { return "simulated error"; }

nvrtcResult nvrtcVersion(int* major, int* minor) {
  *major = *minor = 0;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetNumSupportedArchs(int* count) {
  *count = 0;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetSupportedArchs(int* architectures) { return NVRTC_SUCCESS; }

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char* name,
                               int count, const char* const* headers, const char* const* names) {
  *program = new _nvrtcProgram{{{"source.cc", std::string(kBuiltIns) + source}}};
  for (int i = 0; i < count; ++i) (*program)->files[names[i]] = headers[i];
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) {
  delete *program;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char* const* options) {
  std::string pattern = std::filesystem::temp_directory_path() / "nvrtc-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr) return NVRTC_ERROR_INTERNAL_ERROR;
  const std::filesystem::path folder = pattern;
  for (const auto& [name, text] : program->files) {
    std::filesystem::create_directories((folder / name).parent_path());
    std::ofstream(folder / name) << text;
  }
  // A misaligned pack traps, as it would on a GPU.
  const std::string command = fmt::format(
      "cd '{}' && '{}' -std=c++20 -nostdinc -I. -w -shared -fPIC -fno-exceptions -fno-gnu-unique "
      "-fsanitize=alignment -fsanitize-trap=all source.cc -o kernels.so -lm >log 2>&1",
      pattern, kHostCompiler);
  const int status = std::system(command.c_str());  // NOLINT(bugprone-command-processor)
  program->log = ReadAll(folder / "log");
  const std::string object = ReadAll(folder / "kernels.so");
  program->binary = fmt::format("{} {}", object.size(), object);
  std::filesystem::remove_all(folder);
  return status == 0 ? NVRTC_SUCCESS : NVRTC_ERROR_COMPILATION;
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram p, size_t* size) { return GiveSize(p->log, size); }
nvrtcResult nvrtcGetProgramLog(nvrtcProgram p, char* log) { return Give(p->log, log); }
nvrtcResult nvrtcGetCUBINSize(nvrtcProgram p, size_t* size) { return GiveSize(p->binary, size); }
nvrtcResult nvrtcGetCUBIN(nvrtcProgram p, char* cubin) { return Give(p->binary, cubin); }
nvrtcResult nvrtcGetPTXSize(nvrtcProgram p, size_t* size) { return NVRTC_ERROR_INVALID_PROGRAM; }
nvrtcResult nvrtcGetPTX(nvrtcProgram p, char* ptx) { return NVRTC_ERROR_INVALID_PROGRAM; }

cudaError_t cudaLibraryLoadData(cudaLibrary_t* library, const void* code, cudaJitOption*, void**,
                                unsigned, cudaLibraryOption*, void**, unsigned) {
  char* object = nullptr;
  const ssize_t size = std::strtol(static_cast<const char*>(code), &object, 10);
  const int file = memfd_create("kernels", MFD_CLOEXEC);
  if (write(file, object + 1, size) != size) return cudaErrorInvalidKernelImage;
  void* handle = dlopen(fmt::format("/proc/self/fd/{}", file).c_str(), RTLD_NOW);
  if (handle == nullptr) return cudaErrorInvalidKernelImage;
  *static_cast<Services*>(dlsym(handle, "services")) = {};
  *library = new CUlib_st{file, handle};
  return cudaSuccess;
}

cudaError_t cudaLibraryUnload(cudaLibrary_t library) {
  dlclose(library->handle);
  close(library->file);
  delete library;
  return cudaSuccess;
}

cudaError_t cudaLibraryGetKernel(cudaKernel_t* kernel, cudaLibrary_t library, const char* name) {
  *kernel = static_cast<cudaKernel_t>(dlsym(library->handle, name));
  return *kernel != nullptr ? cudaSuccess : cudaErrorSymbolNotFound;
}

cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void** parameters,
                             size_t shared_bytes, cudaStream_t stream) {
  using partita::cuda::GeneratedArguments;
  auto* kernel = reinterpret_cast<void (*)(GeneratedArguments)>(const_cast<void*>(function));
  const cudaLaunchConfig_t config = {.gridDim = grid, .blockDim = block, .stream = stream};
  return Launch(&config, kernel, *static_cast<const GeneratedArguments*>(parameters[0]));
}
