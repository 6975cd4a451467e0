#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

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
  // With `in_background`, a thread also moves traffic on while the caller computes. The two take
  // turns at the transport, and the thread's error is thrown by the caller's next wait.
  Progress(std::unique_ptr<Transport> transport, std::chrono::duration<double> timeout,
           bool in_background);

  Transport& transport() const { return *transport_; }
  std::chrono::duration<double> timeout() const { return timeout_; }
  void set_timeout(std::chrono::duration<double> timeout) { timeout_ = timeout; }

  // A request that is dropped unfinished waits first. If an exception drops it, its peers may never
  // come, so all traffic is given up instead, and later calls throw.
  std::unique_ptr<Request> Start(Operation operation);
  // Waits for no other rank.
  void Poll();
  void EndOthers(int status);

 private:
  class Handle;

  struct Running {
    Operation operation;
    Transfers transfers;
    bool started = false;
    bool done = false;
  };

  void MoveInBackground(const std::stop_token& stop);

  // These need the mutex. The first returns whether anything happened.
  bool Advance();
  bool IsQueued(const Running& running) const;
  void Wait(const Running& running);
  void GiveUp();
  void ThrowIfGivenUp() const;

  std::unique_ptr<Transport> transport_;
  std::chrono::duration<double> timeout_;
  std::list<Running*> unfinished_;  // Oldest first.
  bool given_up_ = false;
  std::exception_ptr background_error_;
  std::mutex mutex_;
  std::condition_variable_any started_;
  std::jthread mover_;  // Last, so that it ends first.
};

}  // namespace partita
