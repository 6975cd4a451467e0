// NCCL at its least kind. A launch blocks until all of it is done, a sum is rounded after each
// member's term, links take the GPU's memory when they are made, and a GPU serves one member.
#include <nccl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstring>
#include <filesystem>
#include <memory>
#include <sstream>
#include <utility>
#include <vector>

#include "graph/array.h"
#include "graph/error.h"
#include "tests/runtime/cuda/simulator/mailboxes.h"
#include "tests/runtime/cuda/simulator/node.h"

using partita::DType;
using namespace partita::simulator;  // NOLINT(google-build-using-namespace)

struct ncclComm {
  std::string path;
  bool is_root = false;
  std::unique_ptr<Mailboxes> links;
  int splits = 0;
  bool has_rings = false;
  std::set<int> peers;
  int64_t bytes = 0;
};

namespace {

// A link takes a buffer of 10 MiB and one of 2 MiB on each channel (NVIDIA/nccl issue 1685).
constexpr int64_t kLinkBytes = 12 << 20;
constexpr int kLinksOfRingAndTree = 3;

// The calls between ncclGroupStart and ncclGroupEnd.
struct Launch {
  ncclComm_t comm = nullptr;
  cudaStream_t stream = nullptr;
  std::vector<std::function<void()>> collectives;
  std::vector<Mailboxes::Piece> messages;
};

thread_local Launch open_launch;
thread_local int group_depth = 0;
thread_local std::set<ncclComm_t> communicators;
thread_local bool links_cut = false;
thread_local bool failure_reported = false;
thread_local const char* last_error = "";

ncclResult_t Fail(ncclResult_t result, const char* why) {
  last_error = why;
  return result;
}

ncclResult_t Link(ncclComm_t comm, int64_t channels) {
  if (!TakeMemory(channels * kLinkBytes)) return Fail(ncclUnhandledCudaError, "out of memory");
  comm->bytes += channels * kLinkBytes;
  return ncclSuccess;
}

ncclResult_t LinkRings(ncclComm_t comm) {
  if (std::exchange(comm->has_rings, true)) return ncclSuccess;
  return Link(comm, kLinksOfRingAndTree * CurrentGpu().nccl_channels);
}

ncclResult_t Open(ncclComm_t* result, const std::string& path, int rank, int size, bool is_root) {
  auto comm =
      std::make_unique<ncclComm>(path, is_root, std::make_unique<Mailboxes>(path, rank, size));
  const std::vector<std::string> gpus =
      comm->links->Share(fmt::format("{} {}", Variable("NCCL_HOSTID"), CurrentGpu().number));
  if (std::set(gpus.begin(), gpus.end()).size() < gpus.size())
    return Fail(ncclInvalidUsage, "Duplicate GPU detected");
  communicators.insert(*result = comm.release());
  return Variable("NCCL_RUNTIME_CONNECT") == "0" ? LinkRings(*result) : ncclSuccess;
}

DType DTypeOf(ncclDataType_t type) {
  switch (type) {
    case ncclFloat16: return DType::kFloat16;
    case ncclBfloat16: return DType::kBFloat16;
    case ncclFloat32: return DType::kFloat32;
    case ncclFloat64: return DType::kFloat64;
    case ncclInt64: return DType::kInt64;
    default: return DType::kUInt8;
  }
}

// Elements `first` to `first + count` of all members' terms.
void Reduce(const std::vector<std::string>& terms, size_t first, size_t count, ncclDataType_t type,
            ncclRedOp_t op, void* result) {
  const DType dtype = DTypeOf(type);
  const size_t offset = first * SizeOf(dtype);
  std::memcpy(result, terms[0].data() + offset, count * SizeOf(dtype));
  std::vector<double> sums(count), next(count);
  for (const std::string& term : std::span(terms).subspan(1)) {
    ConvertElements(result, dtype, sums.data(), DType::kFloat64, count);
    ConvertElements(term.data() + offset, dtype, next.data(), DType::kFloat64, count);
    std::ranges::transform(sums, next, sums.begin(), [op](double a, double b) {
      return op == ncclSum ? a + b : op == ncclMax ? std::fmax(a, b) : std::fmin(a, b);
    });
    ConvertElements(sums.data(), DType::kFloat64, result, dtype, count);
  }
}

// Adds a call to the open group, or launches it alone.
ncclResult_t Add(ncclComm_t comm, cudaStream_t stream, const std::function<ncclResult_t()>& add) {
  if (open_launch.comm != nullptr && (open_launch.comm != comm || open_launch.stream != stream))
    return Fail(ncclInvalidUsage, "a group of several communicators or streams is not simulated");
  ncclGroupStart();
  open_launch.comm = comm;
  open_launch.stream = stream;
  const ncclResult_t result = add();
  ncclGroupEnd();
  return result;
}

// Members must agree on `call`. Each sends `bytes`, and `finish` is given what all have sent.
ncclResult_t Collective(ncclComm_t comm, cudaStream_t stream, const std::string& call,
                        const void* sent, size_t bytes,
                        const std::function<void(const std::vector<std::string>&)>& finish) {
  return Add(comm, stream, [&] {
    open_launch.collectives.emplace_back([=] {
      PARTITA_CHECK(std::ranges::count(comm->links->Share(call), call) == comm->links->size());
      finish(comm->links->Share({static_cast<const char*>(sent), bytes}));
    });
    return LinkRings(comm);
  });
}

ncclResult_t Message(ncclComm_t comm, cudaStream_t stream, const Mailboxes::Piece& piece) {
  if (piece.peer < 0 || piece.peer >= comm->links->size()) return ncclInvalidArgument;
  return Add(comm, stream, [&] {
    open_launch.messages.push_back(piece);
    const bool is_new = piece.peer != comm->links->rank() && comm->peers.insert(piece.peer).second;
    return Link(comm, is_new ? std::bit_ceil<unsigned>(CurrentGpu().nccl_channels) : 0);
  });
}

size_t BytesOf(size_t count, ncclDataType_t type) { return count * SizeOf(DTypeOf(type)); }

std::string CallOf(const char* name, size_t count, int type, int op, int root) {
  return fmt::format("{} {} {} {} {}", name, count, type, op, root);
}

}  // namespace

int partita::simulator::Communicators() { return communicators.size(); }

int partita::simulator::RootCommunicators() {
  return std::ranges::count_if(communicators, &ncclComm::is_root);
}

void partita::simulator::CutLinks(bool reported) {
  links_cut = true;
  failure_reported = reported;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  static std::atomic<int> made = 0;
  *id = {};
  fmt::format_to(id->internal, "nccl-{}-{}", getpid(), made++);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  if (Variable("SIMULATED_ABSENT_RANK") == std::to_string(rank)) pause();
  return Open(comm, std::filesystem::temp_directory_path() / id.internal, rank, size, true);
}

ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* comm,
                           ncclConfig_t* config) {
  std::vector<std::pair<int, int>> members;  // Their keys and their ranks in the parent.
  int rank = 0;
  for (const std::string& text : parent->links->Share(fmt::format("{} {}", color, key))) {
    int its_color = 0, its_key = 0;
    std::istringstream(text) >> its_color >> its_key;
    if (its_color == color) members.emplace_back(its_key, rank);
    ++rank;
  }
  const std::string path = fmt::format("{}-{}-{}", parent->path, parent->splits++, color);
  *comm = nullptr;
  if (color == NCCL_SPLIT_NOCOLOR) return ncclSuccess;
  const std::pair own(key, parent->links->rank());
  const int place = std::ranges::count_if(members, [&](const auto& other) { return other < own; });
  return Open(comm, path, place, members.size(), false);
}

// It frees memory, which waits for the kernels of those that are not aborted in the same group.
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  would_have_hung |= held_up && group_depth == 0 && communicators.size() > 1;
  TakeMemory(-comm->bytes);
  communicators.erase(comm);
  delete comm;
  if (communicators.empty()) held_up = links_cut = failure_reported = false;
  return ncclSuccess;
}

// The members of a node must call it together.
ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  would_have_hung |= held_up;
  if (!links_cut) comm->links->Share("");
  return ncclCommAbort(comm);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
  *error = failure_reported ? ncclRemoteError : ncclSuccess;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError ? "remote error" : "simulated error";
}

const char* ncclGetLastError(ncclComm_t comm) { return last_error; }

ncclResult_t ncclGroupStart() {
  ++group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (group_depth == 0) return ncclInvalidUsage;
  if (--group_depth > 0 || open_launch.comm == nullptr) return ncclSuccess;
  const Launch launch = std::exchange(open_launch, {});
  Enqueue(launch.stream, [launch] {
    // The rank stops for good at this launch, counted from 1.
    thread_local int launches_left = std::stoi(Variable("SIMULATED_STOP_AT_LAUNCH", "0"));
    if (--launches_left == 0) pause();
    held_up = links_cut;
    if (held_up) return;
    for (const auto& collective : launch.collectives) collective();
    launch.comm->links->Exchange(Mailboxes::Lane::kMessages, launch.messages);
  });
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* sent, void* received, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return Collective(comm, stream, CallOf("all-reduce", count, type, op, 0), sent,
                    BytesOf(count, type),
                    [=](const auto& terms) { Reduce(terms, 0, count, type, op, received); });
}

ncclResult_t ncclAllGather(const void* sent, void* received, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return Collective(comm, stream, CallOf("all-gather", count, type, 0, 0), sent,
                    BytesOf(count, type), [=](const auto& parts) {
                      char* next = static_cast<char*>(received);
                      for (const std::string& part : parts) next += part.copy(next, part.size());
                    });
}

ncclResult_t ncclBroadcast(const void* sent, void* received, size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  return Collective(comm, stream, CallOf("broadcast", count, type, 0, root), sent,
                    comm->links->rank() == root ? BytesOf(count, type) : 0, [=](const auto& parts) {
                      parts[root].copy(static_cast<char*>(received), parts[root].size());
                    });
}

ncclResult_t ncclReduceScatter(const void* sent, void* received, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return Collective(comm, stream, CallOf("reduce-scatter", count, type, op, 0), sent,
                    BytesOf(count * comm->links->size(), type), [=](const auto& terms) {
                      Reduce(terms, count * comm->links->rank(), count, type, op, received);
                    });
}

ncclResult_t ncclReduce(const void* sent, void* received, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return Collective(comm, stream, CallOf("reduce", count, type, op, root), sent,
                    BytesOf(count, type), [=](const auto& terms) {
                      if (comm->links->rank() == root) Reduce(terms, 0, count, type, op, received);
                    });
}

ncclResult_t ncclSend(const void* data, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return Message(
      comm, stream,
      {peer, true, {static_cast<std::byte*>(const_cast<void*>(data)), BytesOf(count, type)}});
}

ncclResult_t ncclRecv(void* data, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return Message(comm, stream,
                 {peer, false, {static_cast<std::byte*>(data), BytesOf(count, type)}});
}
