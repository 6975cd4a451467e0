#pragma once

#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include "runtime/comm/communicator.h"

namespace partita {

// The ranks of a job. Every method but the accessors and Abort must be called by all ranks, unless
// it says otherwise.
class World {
 public:
  virtual ~World() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  // Among the ranks on this rank's node.
  virtual int local_rank() const = 0;
  virtual int local_size() const = 0;

  // A communicator for host memory among `ranks`, in that order. Only they call this. Ranks that
  // belong to several groups must make them in one order.
  virtual std::unique_ptr<Communicator> Group(const std::vector<int>& ranks) = 0;

  // Every rank's text, in order of rank.
  virtual std::vector<std::string> Exchange(const std::string& mine) = 0;

  // Moves this rank's unfinished traffic on, without waiting. A rank may call it alone.
  virtual void Poll() = 0;

  // See TrafficLimits::timeout. A rank may call these alone.
  virtual std::chrono::duration<double> timeout() const = 0;
  virtual void set_timeout(std::chrono::duration<double> timeout) = 0;

  // Ends every rank at once, with this exit status.
  [[noreturn]] virtual void Abort(int status) = 0;
};

}  // namespace partita
