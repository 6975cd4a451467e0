#include "runtime/cuda/nccl_channel.h"

#include <fmt/format.h>

#include <exception>
#include <stdexcept>
#include <utility>
#include <vector>

#include "runtime/cuda/kernels/status.h"

namespace partita::cuda {
namespace {

// Waiting holds back the kernels' stream, and not the host.
class EventRequest final : public Request {
 public:
  EventRequest(const Device& device, Event done) : device_(device), done_(std::move(done)) {}

  void Wait() override {
    Check(cudaStreamWaitEvent(device_.Use(), done_.get()), "waiting for traffic");
  }

 private:
  const Device& device_;
  Event done_;
};

ncclUniqueId SharedId(Communicator& group) {
  ncclUniqueId mine = {};
  if (group.rank() == 0) Check(ncclGetUniqueId(&mine), "starting");
  std::vector<int64_t> bytes(group.size());
  bytes[0] = sizeof(ncclUniqueId);
  ncclUniqueId shared = {};
  group.AllGather(&mine, &shared, bytes, DType::kUInt8)->Wait();
  return shared;
}

}  // namespace

void Check(ncclResult_t status, const char* doing) {
  if (status == ncclSuccess) return;
  throw std::runtime_error(
      fmt::format("NCCL failed while {}: {} {}; set NCCL_DEBUG=WARN for details", doing,
                  ncclGetErrorString(status), ncclGetLastError(nullptr)));
}

NcclChannel::NcclChannel(Device& device, Communicator& group) : device_(device) {
  device.Use();
  stream_ = MakeStream(/*urgent=*/true);
  Check(ncclCommInitRank(&comm_, group.size(), SharedId(group), group.rank()), "connecting");
  device.AddWatch(this, [comm = comm_] {
    ncclResult_t status = ncclSuccess;
    Check(ncclCommGetAsyncError(comm, &status), "checking its traffic");
    if (status != ncclInProgress) Check(status, "exchanging data");
  });
}

// After an error the peers may never come, so the traffic is cut off instead of finished.
NcclChannel::~NcclChannel() {
  bool failed = std::uncaught_exceptions() > 0;
  if (failed) device_.GiveUp("a rank failed, and NCCL could not be stopped afterwards");
  try {
    if (!failed) device_.Drain(stream_.get());
  } catch (const std::exception&) {
    failed = true;
  }
  device_.RemoveWatch(this);
  if (failed) {
    ncclCommAbort(comm_);
  } else {
    ncclCommDestroy(comm_);
  }
}

std::unique_ptr<Request> NcclChannel::Start(
    const std::function<void(ncclComm_t, cudaStream_t)>& calls) {
  const Event ready = RecordEvent(device_.Use());
  Check(cudaStreamWaitEvent(stream_.get(), ready.get()), "starting traffic");
  Check(ncclGroupStart(), "starting traffic");
  try {
    calls(comm_, stream_.get());
  } catch (const std::exception&) {
    ncclGroupEnd();
    throw;
  }
  Check(ncclGroupEnd(), "starting traffic");
  return std::make_unique<EventRequest>(device_, RecordEvent(stream_.get()));
}

}  // namespace partita::cuda
