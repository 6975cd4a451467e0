#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "graph/dtype.h"
#include "graph/reduction.h"

namespace partita {

// Traffic that has started.
class Request {
 public:
  virtual ~Request() = default;
  // Kernels queued after this see the traffic's result, and may reuse its buffers.
  virtual void Wait() = 0;
};

// Traffic among one group of ranks. Each call starts after the kernels queued before it and may
// go on beside later ones; its buffers are its own until Wait. Every member must start the
// group's collectives in one order. Counts are in elements, one for each member in order; they
// may be uneven, zero or above 2^31. Buffers hold the members' parts back to back.
//
// On a GPU a launch may hold up all later work until its peers have made theirs, so the ranks'
// launches, in all groups, must have one order, and messages that cross must be one launch.
class Communicator {
 public:
  virtual ~Communicator() = default;

  virtual int rank() const = 0;  // This rank's place in the group.
  virtual int size() const = 0;

  // The calls between these two are one launch, and none of them may be awaited before its end.
  // Any other call is a launch by itself.
  virtual void BeginLaunch() {}
  virtual void EndLaunch() {}

  // In place. Every member ends with the same bits.
  virtual std::unique_ptr<Request> AllReduce(void* data, int64_t count, DType dtype,
                                             Reduction reduction) = 0;
  virtual std::unique_ptr<Request> AllGather(const void* mine, void* all,
                                             std::span<const int64_t> counts, DType dtype) = 0;
  virtual std::unique_ptr<Request> ReduceScatter(const void* all, void* mine,
                                                 std::span<const int64_t> counts, DType dtype,
                                                 Reduction reduction) = 0;
  virtual std::unique_ptr<Request> AllToAll(const void* sent, std::span<const int64_t> sent_counts,
                                            void* received,
                                            std::span<const int64_t> received_counts,
                                            DType dtype) = 0;
  // Messages from one member to another arrive in the order in which they were sent.
  virtual std::unique_ptr<Request> Send(const void* data, int64_t bytes, int peer) = 0;
  virtual std::unique_ptr<Request> Receive(void* data, int64_t bytes, int peer) = 0;
};

}  // namespace partita
