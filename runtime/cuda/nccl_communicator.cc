#include "runtime/cuda/nccl_communicator.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "graph/error.h"
#include "runtime/cuda/kernels/movement.h"
#include "runtime/cuda/kernels/status.h"

namespace partita::cuda {
namespace {

ncclDataType_t TypeOf(DType dtype) {
  switch (dtype) {
    case DType::kFloat16: return ncclFloat16;
    case DType::kBFloat16: return ncclBfloat16;
    case DType::kFloat32: return ncclFloat32;
    case DType::kFloat64: return ncclFloat64;
    case DType::kInt64: return ncclInt64;
    default: PARTITA_CHECK(dtype == DType::kBool); return ncclUint8;
  }
}

// The sum of booleans is their "or".
ncclRedOp_t OpOf(Reduction reduction, DType dtype) {
  if (reduction == Reduction::kMin) return ncclMin;
  return reduction == Reduction::kMax || dtype == DType::kBool ? ncclMax : ncclSum;
}

bool AreEven(std::span<const int64_t> counts) {
  return counts[0] > 0 && std::ranges::count(counts, counts[0]) == std::ssize(counts);
}

// Calls visit(member, byte offset, count) for each part that is not empty.
void ForEachPart(std::span<const int64_t> counts, DType dtype,
                 const std::function<void(int, int64_t, int64_t)>& visit) {
  int64_t offset = 0;
  for (int member = 0; member < std::ssize(counts); ++member) {
    if (counts[member] > 0) visit(member, offset, counts[member]);
    offset += counts[member] * SizeOf(dtype);
  }
}

const void* At(const void* data, int64_t offset) {
  return static_cast<const std::byte*>(data) + offset;
}

void* At(void* data, int64_t offset) { return static_cast<std::byte*>(data) + offset; }

int64_t SumOf(std::span<const int64_t> counts) { return std::reduce(counts.begin(), counts.end()); }

}  // namespace

void Check(ncclResult_t status, const char* doing) {
  if (status == ncclSuccess) return;
  throw std::runtime_error(
      fmt::format("NCCL failed while {}: {} {}; set NCCL_DEBUG=WARN for details", doing,
                  ncclGetErrorString(status), ncclGetLastError(nullptr)));
}

std::string NameOfRanks(const std::vector<int>& ranks) {
  const auto jumps = [](int a, int b) { return b != a + 1; };
  if (std::ranges::adjacent_find(ranks, jumps) == ranks.end())
    return fmt::format("ranks {} to {}", ranks[0], ranks.back());
  return ranks.size() <= 4 ? fmt::format("ranks {}", fmt::join(ranks, ", "))
                           : fmt::format("ranks {}, {}, ..., {}", ranks[0], ranks[1], ranks.back());
}

struct NcclCommunicator::Launch {
  std::string what;
  Event done;
  Watchdog::Token under_way;  // Until it is awaited.
};

class NcclCommunicator::LaunchRequest final : public Request {
 public:
  LaunchRequest(const NcclCommunicator& group, std::shared_ptr<Launch> launch)
      : group_(group), launch_(std::move(launch)) {}

  // It holds back the kernels' stream, and not the host. On the traffic's own stream the mark could
  // block a GPU's only queue until NCCL's kernel had ended, and nothing would run beside that.
  void Wait() override {
    if (launch_->under_way == nullptr) return;
    const int64_t number = group_.watchdog_.Awaiting(launch_->what);
    launch_->under_way = nullptr;
    cudaStream_t kernels = group_.device_.Use();
    Check(cudaStreamWaitEvent(kernels, launch_->done.get()), "waiting for traffic");
    LaunchFill(kernels, number, {group_.watchdog_.mark(), DType::kInt64}, 1);
  }

 private:
  const NcclCommunicator& group_;
  std::shared_ptr<Launch> launch_;
};

NcclCommunicator::NcclCommunicator(const Device& device, Watchdog& watchdog, ncclComm_t comm,
                                   std::vector<int> ranks, int rank)
    : device_(device),
      watchdog_(watchdog),
      comm_(comm),
      ranks_(std::move(ranks)),
      name_(NameOfRanks(ranks_)),
      rank_(rank),
      stream_(MakeStream(/*urgent=*/true)) {}

void NcclCommunicator::BeginLaunch() {
  PARTITA_CHECK(open_ == nullptr);
  const Event ready = RecordEvent(device_.Use());
  Check(cudaStreamWaitEvent(stream_.get(), ready.get()), "starting traffic");
  open_ = std::make_shared<Launch>();
  Check(ncclGroupStart(), "starting traffic");
}

void NcclCommunicator::EndLaunch() {
  constexpr size_t kMostNamed = 3;
  const std::shared_ptr<Launch> launch = std::exchange(open_, nullptr);
  std::vector<std::string> parts = std::exchange(parts_, {});
  if (parts.size() > kMostNamed) {
    parts[kMostNamed - 1] = fmt::format("{} more", parts.size() - kMostNamed + 1);
    parts.resize(kMostNamed);
  }
  launch->what = fmt::to_string(fmt::join(parts, " and "));
  launch->under_way = watchdog_.Launching(launch->what);
  if (const ncclResult_t status = ncclGroupEnd(); status != ncclSuccess)
    Check(status, ("starting " + launch->what).c_str());
  launch->done = RecordEvent(stream_.get());
}

std::unique_ptr<Request> NcclCommunicator::Start(const std::string& what,
                                                 const std::function<void()>& calls) {
  const bool alone = open_ == nullptr;
  if (alone) BeginLaunch();
  auto request = std::make_unique<LaunchRequest>(*this, open_);
  parts_.push_back(what);
  try {
    calls();
  } catch (const std::exception&) {
    open_ = nullptr;
    ncclGroupEnd();
    throw;
  }
  if (alone) EndLaunch();
  return request;
}

std::string NcclCommunicator::Describe(const char* collective, int64_t count, DType dtype) const {
  return fmt::format("{} of {} bytes among {}", collective, count * SizeOf(dtype), name_);
}

std::unique_ptr<Request> NcclCommunicator::AllReduce(void* data, int64_t count, DType dtype,
                                                     Reduction reduction) {
  return Start(Describe("an all-reduce", count, dtype), [&] {
    if (count == 0) return;
    Check(ncclAllReduce(data, data, count, TypeOf(dtype), OpOf(reduction, dtype), comm_,
                        stream_.get()),
          "starting an all-reduce");
  });
}

std::unique_ptr<Request> NcclCommunicator::AllGather(const void* mine, void* all,
                                                     std::span<const int64_t> counts, DType dtype) {
  constexpr const char* kDoing = "starting an all-gather";
  cudaStream_t stream = stream_.get();
  return Start(Describe("an all-gather", SumOf(counts), dtype), [&] {
    if (AreEven(counts))
      return Check(ncclAllGather(mine, all, counts[0], TypeOf(dtype), comm_, stream), kDoing);
    ForEachPart(counts, dtype, [&](int root, int64_t offset, int64_t count) {
      void* part = At(all, offset);
      Check(ncclBroadcast(root == rank_ ? mine : part, part, count, TypeOf(dtype), root, comm_,
                          stream),
            kDoing);
    });
  });
}

std::unique_ptr<Request> NcclCommunicator::ReduceScatter(const void* all, void* mine,
                                                         std::span<const int64_t> counts,
                                                         DType dtype, Reduction reduction) {
  constexpr const char* kDoing = "starting a reduce-scatter";
  cudaStream_t stream = stream_.get();
  const ncclRedOp_t op = OpOf(reduction, dtype);
  return Start(Describe("a reduce-scatter", SumOf(counts), dtype), [&] {
    if (AreEven(counts))
      return Check(ncclReduceScatter(all, mine, counts[0], TypeOf(dtype), op, comm_, stream),
                   kDoing);
    // Only the root's result is written.
    ForEachPart(counts, dtype, [&](int root, int64_t offset, int64_t count) {
      Check(ncclReduce(At(all, offset), mine, count, TypeOf(dtype), op, root, comm_, stream),
            kDoing);
    });
  });
}

std::unique_ptr<Request> NcclCommunicator::AllToAll(const void* sent,
                                                    std::span<const int64_t> sent_counts,
                                                    void* received,
                                                    std::span<const int64_t> received_counts,
                                                    DType dtype) {
  constexpr const char* kDoing = "starting an all-to-all";
  cudaStream_t stream = stream_.get();
  return Start(Describe("an all-to-all", SumOf(sent_counts), dtype), [&] {
    ForEachPart(sent_counts, dtype, [&](int peer, int64_t offset, int64_t count) {
      Check(ncclSend(At(sent, offset), count, TypeOf(dtype), peer, comm_, stream), kDoing);
    });
    ForEachPart(received_counts, dtype, [&](int peer, int64_t offset, int64_t count) {
      Check(ncclRecv(At(received, offset), count, TypeOf(dtype), peer, comm_, stream), kDoing);
    });
  });
}

std::unique_ptr<Request> NcclCommunicator::Send(const void* data, int64_t bytes, int peer) {
  return Start(fmt::format("a send of {} bytes to rank {}", bytes, ranks_[peer]), [&] {
    if (bytes > 0) Check(ncclSend(data, bytes, ncclUint8, peer, comm_, stream_.get()), "sending");
  });
}

std::unique_ptr<Request> NcclCommunicator::Receive(void* data, int64_t bytes, int peer) {
  return Start(fmt::format("a receive of {} bytes from rank {}", bytes, ranks_[peer]), [&] {
    if (bytes > 0) Check(ncclRecv(data, bytes, ncclUint8, peer, comm_, stream_.get()), "receiving");
  });
}

}  // namespace partita::cuda
