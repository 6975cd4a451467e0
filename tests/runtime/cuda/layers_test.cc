// The driver and each of NVIDIA's libraries alone, with nothing of partita's, so that a failure
// here points at the host. They are loaded by name: one that is missing fails only its own case.
#include <cublasLt.h>
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <cudnn.h>
#include <dlfcn.h>
#include <fmt/format.h>
#include <gmock/gmock.h>
#include <nccl.h>
#include <nvrtc.h>
#include <unistd.h>

#include <array>
#include <climits>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <stdexcept>
#include <string>

// The headers rename some functions by macros, so the name is expanded before it is quoted.
#define QUOTED(name) #name
#define FROM(library, name) Checked<decltype(name)>(library, QUOTED(name))

namespace partita {
namespace {

using ::testing::ElementsAre;

constexpr const char* kDriver = "libcuda.so.1";
constexpr const char* kRuntime = "libcudart.so.13";
constexpr const char* kCublasLt = "libcublasLt.so.13";
constexpr const char* kCudnn = "libcudnn.so.9";
constexpr const char* kNvrtc = "libnvrtc.so.13";
constexpr const char* kNccl = "libnccl.so.2";

// A library's function that throws unless it returns 0, which is success in all of them.
template <typename Function>
class Checked;

template <typename Status, typename... Args>
class Checked<Status(Args...)> {
 public:
  Checked(const char* library, const char* name) : name_(name) {
    void* handle = dlopen(library, RTLD_NOW | RTLD_LOCAL);
    void* address = handle == nullptr ? nullptr : dlsym(handle, name);
    if (address == nullptr) throw std::runtime_error(dlerror());
    function_ = reinterpret_cast<Status (*)(Args...)>(address);
  }

  void operator()(Args... args) const {
    if (const int status = static_cast<int>(function_(args...)); status != 0) {
      throw std::runtime_error(fmt::format("{} returned {}", name_, status));
    }
  }

 private:
  const char* name_;
  Status (*function_)(Args...);
};

// Which of the host's copies was taken.
void SayWhereFrom(const char* library) {
  void* handle = dlopen(library, RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) throw std::runtime_error(dlerror());
  std::array<char, PATH_MAX> folder{};
  ASSERT_EQ(dlinfo(handle, RTLD_DI_ORIGIN, folder.data()), 0);
  fmt::print("{}/{}\n", folder.data(), library);
}

// Makes the first GPU current. A driver that is there but fails is an error, not a reason to skip.
bool UseFirstGpu() {
  void* driver = dlopen(kDriver, RTLD_NOW | RTLD_LOCAL);
  if (driver == nullptr) return false;
  const CUresult status = reinterpret_cast<decltype(&cuInit)>(dlsym(driver, "cuInit"))(0);
  if (status == CUDA_ERROR_NO_DEVICE || status == CUDA_ERROR_STUB_LIBRARY) return false;
  FROM(kDriver, cuInit)(0);
  CUdevice device = 0;
  CUcontext context = nullptr;
  FROM(kDriver, cuDeviceGet)(&device, 0);
  FROM(kDriver, cuDevicePrimaryCtxRetain)(&context, device);
  FROM(kDriver, cuCtxSetCurrent)(context);
  return true;
}

int AttributeOfGpu(CUdevice_attribute attribute) {
  int value = 0;
  FROM(kDriver, cuDeviceGetAttribute)(&value, attribute, 0);
  return value;
}

int ComputeCapability() {
  return 10 * AttributeOfGpu(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
         AttributeOfGpu(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
}

using Four = std::array<float, 4>;

// The few bytes are left to the end of the process.
void* OnGpu(const Four& values) {
  CUdeviceptr address = 0;
  FROM(kDriver, cuMemAlloc)(&address, sizeof(values));
  FROM(kDriver, cuMemcpyHtoD)(address, values.data(), sizeof(values));
  FROM(kDriver, cuCtxSynchronize)();
  return reinterpret_cast<void*>(address);
}

Four FromGpu(void* address) {
  Four values{};
  FROM(kDriver, cuCtxSynchronize)();
  FROM(kDriver, cuMemcpyDtoH)(values.data(), reinterpret_cast<CUdeviceptr>(address), sizeof(Four));
  return values;
}

int NumberIn(const char* variable, int otherwise) {
  const char* text = std::getenv(variable);
  return text == nullptr ? otherwise : std::stoi(text);
}

// From the first rank to the others, through a file, as this program does without MPI.
void ShareId(ncclUniqueId& id, int rank) {
  const char* path = std::getenv("ID_FILE");
  if (path == nullptr) throw std::runtime_error("under mpirun, set ID_FILE to a new file's name");
  if (rank == 0) {
    const std::string partial = std::string(path) + ".part";
    std::ofstream(partial, std::ios::binary).write(id.internal, sizeof(id.internal));
    std::filesystem::rename(partial, path);
    return;
  }
  while (!std::filesystem::exists(path)) usleep(10'000);
  std::ifstream(path, std::ios::binary).read(id.internal, sizeof(id.internal));
}

// Bazel's summary lists a skipped case as passed, so the case's name says which it was.
class Layer : public testing::TestWithParam<bool> {};
INSTANTIATE_TEST_SUITE_P(Gpu, Layer, testing::Values(true), [](const auto&) -> std::string {
  return dlopen(kDriver, RTLD_NOW | RTLD_LOCAL) == nullptr ? "SKIPPED_without_a_GPU" : "OnTheGpu";
});

TEST_P(Layer, Driver) {
  if (!UseFirstGpu()) GTEST_SKIP() << "there is no driver, or it sees no GPU";
  SayWhereFrom(kDriver);
  int version = 0;
  size_t free = 0;
  size_t total = 0;
  std::array<char, 256> name{};
  FROM(kDriver, cuDriverGetVersion)(&version);
  FROM(kDriver, cuDeviceGetName)(name.data(), name.size() - 1, 0);
  FROM(kDriver, cuMemGetInfo)(&free, &total);
  fmt::print("{}: sm_{}, {} multiprocessors, {} of {} MiB free, a driver for CUDA {}.{}\n",
             name.data(), ComputeCapability(),
             AttributeOfGpu(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT), free >> 20, total >> 20,
             version / 1000, version % 1000 / 10);
  EXPECT_GE(version, 13000);
  EXPECT_GE(ComputeCapability(), 80);
  EXPECT_THAT(FromGpu(OnGpu({1, 2, 3, 4})), ElementsAre(1, 2, 3, 4));
}

TEST_P(Layer, Runtime) {
  SayWhereFrom(kRuntime);
  if (!UseFirstGpu()) GTEST_SKIP() << "there is no GPU";
  void* from = OnGpu({1, 2, 3, 4});
  void* to = OnGpu({});
  cudaStream_t stream = nullptr;
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t runnable = nullptr;
  FROM(kRuntime, cudaStreamCreate)(&stream);
  FROM(kRuntime, cudaStreamBeginCapture)(stream, cudaStreamCaptureModeThreadLocal);
  FROM(kRuntime, cudaMemcpyAsync)(to, from, sizeof(Four), cudaMemcpyDeviceToDevice, stream);
  FROM(kRuntime, cudaStreamEndCapture)(stream, &graph);
  EXPECT_THAT(FromGpu(to), ElementsAre(0, 0, 0, 0));
  FROM(kRuntime, cudaGraphInstantiateWithFlags)(&runnable, graph, 0);
  FROM(kRuntime, cudaGraphLaunch)(runnable, stream);
  EXPECT_THAT(FromGpu(to), ElementsAre(1, 2, 3, 4));
}

TEST_P(Layer, CublasLt) {
  SayWhereFrom(kCublasLt);
  if (!UseFirstGpu()) GTEST_SKIP() << "there is no GPU";
  cublasLtHandle_t handle = nullptr;
  cublasLtMatmulDesc_t product = nullptr;
  cublasLtMatrixLayout_t square = nullptr;
  FROM(kCublasLt, cublasLtCreate)(&handle);
  FROM(kCublasLt, cublasLtMatmulDescCreate)(&product, CUBLAS_COMPUTE_32F, CUDA_R_32F);
  FROM(kCublasLt, cublasLtMatrixLayoutCreate)(&square, CUDA_R_32F, 2, 2, 2);
  const float one = 1;
  const float zero = 0;
  void* result = OnGpu({});
  const auto multiply = FROM(kCublasLt, cublasLtMatmul);
  multiply(handle, product, &one, OnGpu({1, 2, 3, 4}), square, OnGpu({5, 6, 7, 8}), square, &zero,
           result, square, result, square, /*algo=*/nullptr, /*workspace=*/nullptr, 0, nullptr);
  EXPECT_THAT(FromGpu(result), ElementsAre(23, 34, 31, 46));  // Column by column.
}

// A convolution makes cuDNN load its other libraries too.
TEST_P(Layer, Cudnn) {
  SayWhereFrom(kCudnn);
  if (!UseFirstGpu()) GTEST_SKIP() << "there is no GPU";
  cudnnHandle_t handle = nullptr;
  cudnnTensorDescriptor_t image = nullptr;
  cudnnFilterDescriptor_t filter = nullptr;
  cudnnConvolutionDescriptor_t window = nullptr;
  FROM(kCudnn, cudnnCreate)(&handle);
  FROM(kCudnn, cudnnCreateTensorDescriptor)(&image);
  FROM(kCudnn, cudnnCreateFilterDescriptor)(&filter);
  FROM(kCudnn, cudnnCreateConvolutionDescriptor)(&window);
  FROM(kCudnn, cudnnSetTensor4dDescriptor)(image, CUDNN_TENSOR_NCHW, CUDNN_DATA_FLOAT, 1, 1, 2, 2);
  FROM(kCudnn, cudnnSetFilter4dDescriptor)(filter, CUDNN_DATA_FLOAT, CUDNN_TENSOR_NCHW, 1, 1, 1, 1);
  const auto set_window = FROM(kCudnn, cudnnSetConvolution2dDescriptor);
  set_window(window, 0, 0, 1, 1, 1, 1, CUDNN_CROSS_CORRELATION, CUDNN_DATA_FLOAT);
  const float one = 1;
  const float zero = 0;
  void* result = OnGpu({});
  const auto convolve = FROM(kCudnn, cudnnConvolutionForward);
  convolve(handle, &one, image, OnGpu({1, 2, 3, 4}), filter, OnGpu({3}), window,
           CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM, /*workspace=*/nullptr, 0, &zero, image,
           result);
  EXPECT_THAT(FromGpu(result), ElementsAre(3, 6, 9, 12));
}

TEST_P(Layer, Nvrtc) {
  SayWhereFrom(kNvrtc);
  const bool has_gpu = UseFirstGpu();
  const char* source = R"(extern "C" __global__ void Twice(float* x) { x[threadIdx.x] *= 2; })";
  const std::string target = fmt::format("-arch=sm_{}", has_gpu ? ComputeCapability() : 90);
  const char* option = target.c_str();
  nvrtcProgram program = nullptr;
  size_t bytes = 0;
  FROM(kNvrtc, nvrtcCreateProgram)(&program, source, "twice.cu", 0, nullptr, nullptr);
  FROM(kNvrtc, nvrtcCompileProgram)(program, 1, &option);
  FROM(kNvrtc, nvrtcGetCUBINSize)(program, &bytes);
  std::string code(bytes, 0);
  FROM(kNvrtc, nvrtcGetCUBIN)(program, code.data());
  ASSERT_THAT(code, testing::HasSubstr("Twice"));
  if (!has_gpu) GTEST_SKIP() << "it compiles, but there is no GPU";
  CUmodule module = nullptr;
  CUfunction kernel = nullptr;
  void* values = OnGpu({1, 2, 3, 4});
  std::array<void*, 1> arguments = {static_cast<void*>(&values)};
  FROM(kDriver, cuModuleLoadData)(&module, code.data());
  FROM(kDriver, cuModuleGetFunction)(&kernel, module, "Twice");
  FROM(kDriver, cuLaunchKernel)(kernel, 1, 1, 1, 4, 1, 1, 0, nullptr, arguments.data(), nullptr);
  EXPECT_THAT(FromGpu(values), ElementsAre(2, 4, 6, 8));
}

// Under mpirun, all ranks take the first GPU. NCCL allows that if their NCCL_HOSTID differ.
TEST_P(Layer, Nccl) {
  SayWhereFrom(kNccl);
  if (!UseFirstGpu()) GTEST_SKIP() << "there is no GPU";
  const int rank = NumberIn("OMPI_COMM_WORLD_RANK", 0);
  const int size = NumberIn("OMPI_COMM_WORLD_SIZE", 1);
  ncclUniqueId id{};
  ncclComm_t communicator = nullptr;
  if (rank == 0) FROM(kNccl, ncclGetUniqueId)(&id);
  if (size > 1) ShareId(id, rank);
  FROM(kNccl, ncclCommInitRank)(&communicator, size, id, rank);
  void* sums = OnGpu({});
  const auto all_reduce = FROM(kNccl, ncclAllReduce);
  all_reduce(OnGpu({1, 2, 3, 4}), sums, 4, ncclFloat, ncclSum, communicator, nullptr);
  EXPECT_THAT(FromGpu(sums), ElementsAre(size, 2 * size, 3 * size, 4 * size));
  FROM(kNccl, ncclCommDestroy)(communicator);
}

}  // namespace
}  // namespace partita
