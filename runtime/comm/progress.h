#pragma once

#include <chrono>
#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <string>

#include "runtime/comm/communicator.h"
#include "runtime/comm/transport.h"

namespace partita {

using Transfers = std::deque<std::unique_ptr<Transfer>>;

// Traffic that goes in rounds, each of which starts when the one before it has ended.
struct Operation {
  // Starts the next round's transfers, or returns false if no round is left.
  std::function<bool(Transfers&)> next_round;
  std::function<std::string()> describe;
  // Operations with the same queue run one after another. Null waits for nothing.
  const void* queue = nullptr;
};

// All of one rank's unfinished traffic. Waiting for any of it moves all of it on, so ranks may
// wait in different orders.
class Progress : public std::enable_shared_from_this<Progress> {
 public:
  Progress(std::unique_ptr<Transport> transport, std::chrono::duration<double> timeout)
      : transport_(std::move(transport)), timeout_(timeout) {}

  Transport& transport() const { return *transport_; }

  // A request that is dropped unfinished waits first. If an exception drops it, its peers may never
  // come, so all traffic is given up instead, and later calls throw.
  std::unique_ptr<Request> Start(Operation operation);
  // Never blocks. Returns whether anything happened.
  bool Advance();

 private:
  class Handle;

  struct Running {
    Operation operation;
    Transfers transfers;
    bool started = false;
    bool done = false;
  };

  bool IsQueued(const Running& running) const;
  void Wait(const Running& running);
  void GiveUp();
  void ThrowIfGivenUp() const;

  std::unique_ptr<Transport> transport_;
  std::chrono::duration<double> timeout_;
  std::list<Running*> unfinished_;  // Oldest first.
  bool given_up_ = false;
};

}  // namespace partita
