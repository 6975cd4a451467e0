#include "runtime/cuda/nccl_communicator.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <functional>
#include <optional>

#include "graph/error.h"
#include "runtime/cuda/kernels/status.h"
#include "runtime/cuda/nccl_channel.h"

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

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(Device& device, Communicator& group)
      : rank_(group.rank()), size_(group.size()), main_(device, group) {
    if (size_ != 2) return;
    for (auto& channel : from_) channel.emplace(device, group);
    MeetPeer(device);
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  std::unique_ptr<Request> AllReduce(void* data, int64_t count, DType dtype,
                                     Reduction reduction) override {
    return main_.Start([&](ncclComm_t comm, cudaStream_t stream) {
      if (count == 0) return;
      Check(ncclAllReduce(data, data, count, TypeOf(dtype), OpOf(reduction, dtype), comm, stream),
            "starting an all-reduce");
    });
  }

  std::unique_ptr<Request> AllGather(const void* mine, void* all, std::span<const int64_t> counts,
                                     DType dtype) override {
    constexpr const char* kDoing = "starting an all-gather";
    return main_.Start([&](ncclComm_t comm, cudaStream_t stream) {
      if (AreEven(counts)) {
        return Check(ncclAllGather(mine, all, counts[0], TypeOf(dtype), comm, stream), kDoing);
      }
      ForEachPart(counts, dtype, [&](int root, int64_t offset, int64_t count) {
        void* part = At(all, offset);
        Check(ncclBroadcast(root == rank_ ? mine : part, part, count, TypeOf(dtype), root, comm,
                            stream),
              kDoing);
      });
    });
  }

  std::unique_ptr<Request> ReduceScatter(const void* all, void* mine,
                                         std::span<const int64_t> counts, DType dtype,
                                         Reduction reduction) override {
    constexpr const char* kDoing = "starting a reduce-scatter";
    const ncclRedOp_t op = OpOf(reduction, dtype);
    return main_.Start([&](ncclComm_t comm, cudaStream_t stream) {
      if (AreEven(counts)) {
        return Check(ncclReduceScatter(all, mine, counts[0], TypeOf(dtype), op, comm, stream),
                     kDoing);
      }
      // Only the root's result is written.
      ForEachPart(counts, dtype, [&](int root, int64_t offset, int64_t count) {
        Check(ncclReduce(At(all, offset), mine, count, TypeOf(dtype), op, root, comm, stream),
              kDoing);
      });
    });
  }

  std::unique_ptr<Request> AllToAll(const void* sent, std::span<const int64_t> sent_counts,
                                    void* received, std::span<const int64_t> received_counts,
                                    DType dtype) override {
    constexpr const char* kDoing = "starting an all-to-all";
    return main_.Start([&](ncclComm_t comm, cudaStream_t stream) {
      ForEachPart(sent_counts, dtype, [&](int peer, int64_t offset, int64_t count) {
        Check(ncclSend(At(sent, offset), count, TypeOf(dtype), peer, comm, stream), kDoing);
      });
      ForEachPart(received_counts, dtype, [&](int peer, int64_t offset, int64_t count) {
        Check(ncclRecv(At(received, offset), count, TypeOf(dtype), peer, comm, stream), kDoing);
      });
    });
  }

  std::unique_ptr<Request> Send(const void* data, int64_t bytes, int peer) override {
    return ChannelFrom(rank_).Start([&](ncclComm_t comm, cudaStream_t stream) {
      if (bytes > 0) Check(ncclSend(data, bytes, ncclUint8, peer, comm, stream), "sending");
    });
  }

  std::unique_ptr<Request> Receive(void* data, int64_t bytes, int peer) override {
    return ChannelFrom(peer).Start([&](ncclComm_t comm, cudaStream_t stream) {
      if (bytes > 0) Check(ncclRecv(data, bytes, ncclUint8, peer, comm, stream), "receiving");
    });
  }

 private:
  NcclChannel& ChannelFrom(int sender) { return size_ == 2 ? *from_[sender] : main_; }

  // NCCL links two ranks at their first message, and blocks the host until both have come.
  void MeetPeer(const Device& device) {
    void* byte = nullptr;
    Check(cudaMalloc(&byte, 1), "connecting");
    const Owned<void*, cudaFree> owner(byte);
    for (const int sender : {0, 1}) {
      (sender == rank_ ? Send(byte, 1, 1 - rank_) : Receive(byte, 1, sender))->Wait();
      device.Drain(device.Use());
    }
  }

  int rank_;
  int size_;
  NcclChannel main_;
  std::array<std::optional<NcclChannel>, 2> from_;  // By sender, in a group of two.
};

}  // namespace

std::unique_ptr<Communicator> MakeNcclCommunicator(Device& device, Communicator& group) {
  return std::make_unique<NcclCommunicator>(device, group);
}

}  // namespace partita::cuda
