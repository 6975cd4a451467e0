#include "runtime/cpu/host_backend.h"

#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <stdexcept>
#include <string>

#include "graph/error.h"

namespace partita {
namespace {

constexpr int64_t kKibibyte = 1024;
constexpr size_t kHugePageBytes = size_t{2} << 20;

}  // namespace

DeviceMemory HostBackend::Allocate(int64_t bytes) {
  PARTITA_CHECK(bytes >= 0);
  const size_t wanted = std::max<size_t>(bytes, 1);
  // A huge page must be aligned to its size. The slack for that is never touched.
  const size_t slack = wanted >= kHugePageBytes ? kHugePageBytes : 0;
  const size_t length = wanted + slack;
  void* const mapping =
      mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) {
    throw std::runtime_error(fmt::format(
        "cannot allocate {:.2f} GiB of host memory ({}); use a smaller batch, more ranks on more "
        "nodes, or a cluster file that states this node's memory",
        static_cast<double>(bytes) / (1 << 30), std::strerror(errno)));
  }
  void* start = mapping;
  if (slack > 0) {
    size_t space = length;
    std::align(kHugePageBytes, wanted, start, space);
    // Only advice: a system without huge pages refuses it, and loses nothing but speed.
    madvise(start, wanted, MADV_HUGEPAGE);
  }
  return {static_cast<std::byte*>(start), [=](std::byte*) { munmap(mapping, length); }};
}

int64_t HostBackend::PeakBytes() {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word;) {
    int64_t kibibytes = 0;
    if (word == "VmHWM:" && status >> kibibytes) return kibibytes * kKibibyte;
  }
  // Second best, as it starts from the size of the process that launched this one.
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss * kKibibyte;
}

void HostBackend::Upload(const void* host, void* device, int64_t bytes) {
  if (bytes > 0) std::memcpy(device, host, bytes);
}

void HostBackend::Download(const void* device, void* host, int64_t bytes) {
  if (bytes > 0) std::memcpy(host, device, bytes);
}

}  // namespace partita
