#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <thread>

#include "graph/error.h"
#include "runtime/comm/world.h"

namespace partita {

// The process's exit status for an error: 2 for bad input, 3 where no plan fits, else 1.
int ExitStatusOf(const std::exception& error);

// An error that every rank knows of and throws, so that one of them can report it.
class SharedError : public std::runtime_error {
 public:
  SharedError(int status, const std::string& message)
      : std::runtime_error(message), status_(status) {}
  int status() const { return status_; }

 private:
  int status_;
};

// The running ranks, as one of them sees them. All ranks must make the same calls.
class Ranks {
 public:
  // Takes progress and warnings, one line at a time, though not always on one thread.
  using Log = std::function<void(const std::string&)>;

  // The world must outlive it. Only the first rank's log is used.
  explicit Ranks(World& world, Log log = {});

  World& world() const { return world_; }
  // Among all ranks, for host memory.
  Communicator& everyone() const { return *everyone_; }
  bool is_first() const { return world_.rank() == 0; }

  void Say(const std::string& line) const;
  void Warn(const std::string& line) const { Say("warning: " + line); }
  // While the result lives, says every so often that `work` goes on. Quick work stays silent.
  using Activity = std::jthread;
  [[nodiscard]] Activity Doing(std::string work) const;

  // Runs work that involves no other rank. If it throws on any, all throw the first one's error.
  void Together(const std::function<void()>& work) const;
  // The same for work that only the first rank does. Every rank gets its result.
  std::string OnFirst(const std::function<std::string()>& work) const;
  int64_t Largest(int64_t value) const;
  int64_t Least(int64_t value) const { return -Largest(-value); }

 private:
  World& world_;
  Log log_;
  mutable std::mutex log_mutex_;
  std::unique_ptr<Communicator> everyone_;
};

}  // namespace partita
