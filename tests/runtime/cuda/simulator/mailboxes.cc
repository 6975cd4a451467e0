#include "tests/runtime/cuda/simulator/mailboxes.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <set>

#include "graph/error.h"

namespace partita::simulator {

struct Mailboxes::Box {
  std::atomic<bool> full;
  size_t left;  // Of the piece, these bytes included.
  std::byte bytes[1 << 16];
};

Mailboxes::Mailboxes(const std::string& path, int rank, int size) : rank_(rank), size_(size) {
  const int file = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  PARTITA_CHECK(file >= 0 && ftruncate(file, MappedBytes()) == 0);
  void* mapping = mmap(nullptr, MappedBytes(), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  PARTITA_CHECK(mapping != MAP_FAILED);
  boxes_ = static_cast<Box*>(mapping);
  Share("");
  if (rank == 0) unlink(path.c_str());
}

Mailboxes::~Mailboxes() { munmap(boxes_, MappedBytes()); }

size_t Mailboxes::MappedBytes() const { return 2 * size_ * size_ * sizeof(Box); }

void Mailboxes::Exchange(Lane lane, std::vector<Piece> pieces) {
  // True once the piece is through.
  const auto move_on = [&](Piece& piece, bool& moved) {
    const int from = piece.leaves ? rank_ : piece.peer;
    const int to = piece.leaves ? piece.peer : rank_;
    Box& box = boxes_[(static_cast<int>(lane) * size_ + from) * size_ + to];
    if (box.full == piece.leaves) return false;
    if (piece.bytes.empty()) return true;
    const size_t count = std::min(piece.bytes.size(), sizeof(box.bytes));
    if (piece.leaves) {
      box.left = piece.bytes.size();
      std::memcpy(box.bytes, piece.bytes.data(), count);
    } else if (box.left == piece.bytes.size()) {
      std::memcpy(piece.bytes.data(), box.bytes, count);
    } else {
      std::fprintf(stderr, "member %d sent %zu bytes where member %d takes %zu\n", from, box.left,
                   to, piece.bytes.size());
      std::abort();
    }
    box.full = piece.leaves;
    piece.bytes = piece.bytes.subspan(count);
    moved = true;
    return !piece.leaves && piece.bytes.empty();
  };
  std::erase_if(pieces, [](const Piece& piece) { return piece.bytes.empty(); });
  while (!pieces.empty()) {
    bool moved = false;
    std::set<std::pair<int, bool>> busy;
    for (auto piece = pieces.begin(); piece != pieces.end();) {
      const bool ended = busy.emplace(piece->peer, piece->leaves).second && move_on(*piece, moved);
      piece = ended ? pieces.erase(piece) : piece + 1;
      moved |= ended;
    }
    if (!moved) usleep(100);
  }
}

std::vector<std::string> Mailboxes::Share(std::string mine) {
  size_t length = mine.size();
  std::vector<size_t> lengths(size_);
  std::vector<Piece> pieces;
  for (int peer = 0; peer < size_; ++peer) {
    pieces.push_back({peer, true, std::as_writable_bytes(std::span(&length, 1))});
    pieces.push_back({peer, false, std::as_writable_bytes(std::span(&lengths[peer], 1))});
  }
  Exchange(Lane::kCollectives, pieces);
  std::vector<std::string> all(size_);
  for (Piece& piece : pieces) {
    all[piece.peer].resize(lengths[piece.peer]);
    piece.bytes = std::as_writable_bytes(std::span(piece.leaves ? mine : all[piece.peer]));
  }
  Exchange(Lane::kCollectives, pieces);
  return all;
}

}  // namespace partita::simulator
