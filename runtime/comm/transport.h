#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>

namespace partita {

// One message on its way. It must not outlive its transport.
class Transfer {
 public:
  virtual ~Transfer() = default;
  // Never blocks. Throws if the message's two ends disagree on its length.
  virtual bool Done() = 0;
};

// One rank's means of exchanging messages, on which the collectives are written. Messages from one
// rank to another with one tag match in order. A send may stay unfinished until it is received.
class Transport {
 public:
  struct Place {
    int rank = 0;
    int size = 1;
    int local_rank = 0;
    int local_size = 1;
  };

  virtual ~Transport() = default;

  virtual Place place() const = 0;

  virtual std::unique_ptr<Transfer> Send(const std::byte* data, int bytes, int rank, int tag) = 0;
  virtual std::unique_ptr<Transfer> Receive(std::byte* data, int bytes, int rank, int tag) = 0;

  // Gives up the processor for a moment, after `waited` in which no transfer ended. Returns false
  // if it is certain that none ever will.
  virtual bool Idle(std::chrono::duration<double> waited) = 0;

  // Ends the ranks that live in other processes.
  virtual void EndOthers(int status) = 0;
};

}  // namespace partita
