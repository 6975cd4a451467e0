// Copies between a simulated GPU and pinned memory.
#include <cuda_runtime_api.h>
#include <gmock/gmock.h>

#include <cmath>
#include <stdexcept>

#include "api/calibration/host_timing.h"
#include "runtime/comm/local_world.h"
#include "runtime/cuda/entry.h"

namespace partita {
namespace {

class HostCopies : public testing::Test {
 protected:
  void FillDevice(double value) {
    void* const address = device_.get();
    backend_->PrepareFill(value, DType::kFloat32, 1)->Run({}, {&address, 1}, nullptr);
  }

  float OnDevice() {
    float value = 0;
    backend_->Download(device_.get(), &value, kBytes);
    return value;
  }

  float& OnHost() { return *reinterpret_cast<float*>(host_.get()); }

  static constexpr int64_t kBytes = sizeof(float);
  const std::unique_ptr<Backend> backend_{PartitaMakeCudaBackend({})};
  const DeviceMemory device_ = backend_->Allocate(kBytes);
  const DeviceMemory host_ = backend_->AllocateOnHost(kBytes);
};

TEST_F(HostCopies, ArriveOnlyOnceTheyAreAwaited) {
  OnHost() = 3;
  const std::unique_ptr<Request> upload = backend_->StartUpload(host_.get(), device_.get(), kBytes);
  EXPECT_TRUE(std::isnan(OnDevice()));
  upload->Wait();
  EXPECT_EQ(OnDevice(), 3);
}

TEST_F(HostCopies, TakeWhatOverwritesTheirSourceBeforeTheWait) {
  FillDevice(1);
  const std::unique_ptr<Request> copy = backend_->StartDownload(device_.get(), host_.get(), kBytes);
  FillDevice(2);
  copy->Wait();
  backend_->Synchronize();
  EXPECT_EQ(OnHost(), 2);
}

TEST_F(HostCopies, FailIfTheyCouldOvertakeAKernel) {
  cudaStream_t stream = nullptr;
  ASSERT_EQ(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, 0), cudaSuccess);
  FillDevice(1);
  EXPECT_EQ(cudaMemcpyAsync(host_.get(), device_.get(), kBytes, cudaMemcpyDeviceToHost, stream),
            cudaErrorIllegalState);
  cudaStreamDestroy(stream);
}

TEST_F(HostCopies, AreCalibrated) {
  const std::unique_ptr<World> world = MakeSoloWorld();
  const HostRates rates = TimeHostLink(Ranks(*world), *backend_);
  EXPECT_GT(rates.one_way, 0);
  EXPECT_GT(rates.both_ways, 0);
}

TEST_F(HostCopies, RunAnewInEachLaunchOfAGraph) {
  const auto replay =
      backend_->Record([&] { backend_->StartUpload(host_.get(), device_.get(), kBytes)->Wait(); });
  for (const float value : {4.0F, 5.0F}) {
    OnHost() = value;
    replay();
    EXPECT_EQ(OnDevice(), value);
  }
}

TEST_F(HostCopies, SpoilAGraphThatDoesNotWaitForThem) {
  const auto work = [&] { backend_->StartUpload(host_.get(), device_.get(), kBytes); };
  EXPECT_THAT([&] { backend_->Record(work); },
              testing::ThrowsMessage<std::runtime_error>(testing::HasSubstr("ending a capture")));
}

}  // namespace
}  // namespace partita
