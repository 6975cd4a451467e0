#include "runtime/comm/local_world.h"

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <exception>
#include <list>
#include <mutex>
#include <stdexcept>
#include <thread>
#include <utility>
#include <vector>

#include "graph/error.h"
#include "runtime/comm/transport_world.h"

namespace partita {
namespace {

// One end of a message. Whichever end comes second makes the copy.
struct End {
  int from = 0;
  int to = 0;
  int tag = 0;
  int bytes = 0;
  const std::byte* source = nullptr;  // Of a send.
  std::byte* target = nullptr;        // Of a receive.
  bool done = false;

  bool Matches(const End& other) const {
    return from == other.from && to == other.to && tag == other.tag &&
           (source == nullptr) != (other.source == nullptr);
  }
};

// What the ranks' threads share.
class Switchboard {
 public:
  explicit Switchboard(int size) : ranks_(size) {}

  int size() const { return std::ssize(ranks_); }

  void Post(End& end) {
    const std::scoped_lock lock(mutex_);
    const auto match =
        std::ranges::find_if(unmatched_, [&](const End* other) { return end.Matches(*other); });
    if (match == unmatched_.end()) {
      unmatched_.push_back(&end);
      return;
    }
    End& send = end.source != nullptr ? end : **match;
    End& receive = end.source != nullptr ? **match : end;
    if (send.bytes != receive.bytes) {
      throw std::runtime_error(fmt::format("rank {} sent {} bytes where rank {} expected {}",
                                           end.from, send.bytes, end.to, receive.bytes));
    }
    std::memcpy(receive.target, send.source, send.bytes);
    send.done = receive.done = true;
    unmatched_.erase(match);
    for (const int rank : {end.from, end.to}) {
      ranks_[rank].has_news = true;
      ranks_[rank].wake.notify_one();
    }
  }

  bool IsDone(const End& end) {
    const std::scoped_lock lock(mutex_);
    return end.done;
  }

  void Withdraw(End& end) {
    const std::scoped_lock lock(mutex_);
    if (!end.done) unmatched_.remove(&end);
  }

  // Returns false on a deadlock.
  bool WaitForNews(int rank) {
    std::unique_lock lock(mutex_);
    RankState& state = ranks_[rank];
    if (!state.has_news && !first_error_) {
      state.waiting = true;
      const bool stuck = std::ranges::all_of(ranks_, &RankState::IsStill);
      // The limit only lets the caller watch its own timeout.
      if (!stuck) state.wake.wait_for(lock, std::chrono::milliseconds(100));
      state.waiting = false;
      if (stuck) return false;
    }
    if (first_error_) throw std::runtime_error("another rank has failed");
    state.has_news = false;
    return true;
  }

  void Leave(int rank, const std::exception_ptr& error) {
    const std::scoped_lock lock(mutex_);
    ranks_[rank].ended = true;
    if (!first_error_) first_error_ = error;
    for (RankState& state : ranks_) state.wake.notify_one();
  }

  // Only once every rank has left.
  void RethrowFirstError() const {
    if (first_error_) std::rethrow_exception(first_error_);
  }

 private:
  struct RankState {
    std::condition_variable wake;
    bool has_news = false;
    bool waiting = false;
    bool ended = false;

    bool IsStill() const { return ended || (waiting && !has_news); }
  };

  std::mutex mutex_;
  std::vector<RankState> ranks_;
  std::list<End*> unmatched_;  // Oldest first.
  std::exception_ptr first_error_;
};

class LocalTransfer final : public Transfer {
 public:
  LocalTransfer(Switchboard& board, const End& end) : board_(board), end_(end) {
    board_.Post(end_);
  }
  ~LocalTransfer() override { board_.Withdraw(end_); }

  bool Done() override { return board_.IsDone(end_); }

 private:
  Switchboard& board_;
  End end_;
};

class LocalTransport final : public Transport {
 public:
  LocalTransport(std::shared_ptr<Switchboard> board, int rank)
      : board_(std::move(board)), rank_(rank) {}

  Place place() const override { return {rank_, board_->size(), rank_, board_->size()}; }

  std::unique_ptr<Transfer> Send(const std::byte* data, int bytes, int rank, int tag) override {
    return std::make_unique<LocalTransfer>(*board_, End{rank_, rank, tag, bytes, data, nullptr});
  }

  std::unique_ptr<Transfer> Receive(std::byte* data, int bytes, int rank, int tag) override {
    return std::make_unique<LocalTransfer>(*board_, End{rank, rank_, tag, bytes, nullptr, data});
  }

  bool Idle(std::chrono::duration<double> waited) override { return board_->WaitForNews(rank_); }

  void EndOthers(int status) override {}  // They end with the process.

 private:
  std::shared_ptr<Switchboard> board_;
  int rank_;
};

}  // namespace

void RunLocalWorld(int size, const std::function<void(World&)>& body, const TrafficLimits& limits) {
  PARTITA_CHECK(size >= 1);
  const auto board = std::make_shared<Switchboard>(size);
  const auto run_rank = [&](int rank) {
    try {
      body(*MakeWorld(std::make_unique<LocalTransport>(board, rank), limits));
      board->Leave(rank, nullptr);
    } catch (...) {
      board->Leave(rank, std::current_exception());
    }
  };
  std::vector<std::jthread> threads;
  for (int rank = 0; rank < size; ++rank) {
    try {
      threads.emplace_back(run_rank, rank);
    } catch (const std::exception&) {
      board->Leave(rank, std::current_exception());
      break;
    }
  }
  threads.clear();
  board->RethrowFirstError();
}

std::unique_ptr<World> MakeSoloWorld(const TrafficLimits& limits) {
  return MakeWorld(std::make_unique<LocalTransport>(std::make_shared<Switchboard>(1), 0), limits);
}

}  // namespace partita
