#include <nccl.h>

#include <cstring>
#include <latch>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "tests/runtime/cuda/simulator/node.h"

using partita::DType;
using partita::Reduction;

struct ncclComm {
  std::unique_ptr<partita::Communicator> group;

  std::vector<int64_t> ForEach(size_t count) const {
    return std::vector<int64_t>(group->size(), count);
  }
  std::vector<int64_t> ForRoot(size_t count, int root) const {
    std::vector<int64_t> counts = ForEach(0);
    counts.at(root) = count;
    return counts;
  }
};

namespace {

thread_local partita::World* current_world = nullptr;
thread_local bool links_broken = false;
thread_local int communicators = 0;
thread_local bool hung = false;

// Where a communicator's members learn each other's ranks in the world. An id holds its address.
struct Meeting {
  std::once_flag opened;
  std::vector<int> ranks;
  std::optional<std::latch> arrived;
};

DType DTypeOf(ncclDataType_t type) {
  switch (type) {
    case ncclFloat16: return DType::kFloat16;
    case ncclBfloat16: return DType::kBFloat16;
    case ncclFloat32: return DType::kFloat32;
    case ncclFloat64: return DType::kFloat64;
    case ncclInt64: return DType::kInt64;
    default: return DType::kBool;
  }
}

Reduction ReductionOf(ncclRedOp_t op) {
  if (op == ncclSum) return Reduction::kSum;
  return op == ncclMax ? Reduction::kMax : Reduction::kMin;
}

ncclResult_t Queue(cudaStream_t stream,
                   const std::function<std::unique_ptr<partita::Request>()>& start) {
  partita::simulator::Enqueue(stream, [=] { stream->traffic.push_back(start()); });
  return ncclSuccess;
}

}  // namespace

void partita::simulator::UseWorld(World& world) { current_world = &world; }

void partita::simulator::BreakLinks() { links_broken = true; }

void partita::simulator::WaitForAllKernels() { hung |= links_broken && communicators > 0; }

bool partita::simulator::WouldHaveHung() { return hung; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  thread_local std::vector<std::unique_ptr<Meeting>> meetings;
  const void* address = meetings.emplace_back(std::make_unique<Meeting>()).get();
  std::memcpy(id->internal, static_cast<const void*>(&address), sizeof(address));
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  if (current_world == nullptr) return ncclInvalidUsage;
  void* address = nullptr;
  std::memcpy(static_cast<void*>(&address), id.internal, sizeof(address));
  Meeting& meeting = *static_cast<Meeting*>(address);
  std::call_once(meeting.opened, [&] {
    meeting.ranks.resize(size);
    meeting.arrived.emplace(size);
  });
  meeting.ranks[rank] = current_world->rank();
  meeting.arrived->arrive_and_wait();
  *comm = new ncclComm{current_world->Group(meeting.ranks)};
  ++communicators;
  // The meeting lasts only as long as the thread that made the id.
  int64_t nothing = 0;
  (*comm)->group->AllReduce(&nothing, 1, DType::kInt64, Reduction::kSum)->Wait();
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  --communicators;
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) { return ncclCommDestroy(comm); }

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
  *error = links_broken ? ncclRemoteError : ncclSuccess;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError ? "remote error" : "simulated error";
}

const char* ncclGetLastError(ncclComm_t comm) { return ""; }

ncclResult_t ncclGroupStart() { return ncclSuccess; }

ncclResult_t ncclGroupEnd() { return ncclSuccess; }

ncclResult_t ncclAllReduce(const void* sent, void* received, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  // Out of place, or a sum of bytes, is more than is simulated.
  if (sent != received || (type == ncclUint8 && op == ncclSum)) return ncclInvalidArgument;
  return Queue(stream, [=] {
    return comm->group->AllReduce(received, count, DTypeOf(type), ReductionOf(op));
  });
}

ncclResult_t ncclAllGather(const void* sent, void* received, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return Queue(stream, [=] {
    return comm->group->AllGather(sent, received, comm->ForEach(count), DTypeOf(type));
  });
}

ncclResult_t ncclBroadcast(const void* sent, void* received, size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  return Queue(stream, [=] {
    return comm->group->AllGather(sent, received, comm->ForRoot(count, root), DTypeOf(type));
  });
}

ncclResult_t ncclReduceScatter(const void* sent, void* received, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return Queue(stream, [=] {
    return comm->group->ReduceScatter(sent, received, comm->ForEach(count), DTypeOf(type),
                                      ReductionOf(op));
  });
}

ncclResult_t ncclReduce(const void* sent, void* received, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return Queue(stream, [=] {
    return comm->group->ReduceScatter(sent, received, comm->ForRoot(count, root), DTypeOf(type),
                                      ReductionOf(op));
  });
}

ncclResult_t ncclSend(const void* data, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return Queue(stream,
               [=] { return comm->group->Send(data, count * SizeOf(DTypeOf(type)), peer); });
}

ncclResult_t ncclRecv(void* data, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return Queue(stream,
               [=] { return comm->group->Receive(data, count * SizeOf(DTypeOf(type)), peer); });
}
