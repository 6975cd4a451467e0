#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace partita::simulator {

// Links among threads or processes, through a file that all of them map. Nothing is buffered: a
// send ends only when its receiver has taken all of it.
class Mailboxes {
 public:
  // As in NCCL, collectives and messages have links of their own.
  enum class Lane : uint8_t { kCollectives, kMessages };
  struct Piece {
    int peer = 0;
    bool leaves = false;
    std::span<std::byte> bytes;
  };

  // Returns once all `size` members have opened `path`.
  Mailboxes(const std::string& path, int rank, int size);
  Mailboxes(const Mailboxes&) = delete;
  Mailboxes& operator=(const Mailboxes&) = delete;
  ~Mailboxes();

  int rank() const { return rank_; }
  int size() const { return size_; }

  // Moves all pieces side by side, though those on one link in order. It blocks for as long as it
  // takes, and ends the process if the two ends of a piece differ in length.
  void Exchange(Lane lane, std::vector<Piece> pieces);
  // Every member's bytes, in order.
  std::vector<std::string> Share(std::string mine);

 private:
  struct Box;

  size_t MappedBytes() const;

  int rank_;
  int size_;
  Box* boxes_ = nullptr;
};

}  // namespace partita::simulator
