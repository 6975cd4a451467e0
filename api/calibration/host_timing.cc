#include "api/calibration/host_timing.h"

#include <algorithm>
#include <memory>
#include <vector>

#include "cost_model/fit/median.h"
#include "cost_model/host_link.h"

namespace partita {
namespace {

constexpr int64_t kBytes = kMostPieceElements * sizeof(float);  // As an update copies them.
constexpr int kCopies = 8;
constexpr int kRepeats = 3;

}  // namespace

HostRates TimeHostLink(const Ranks& ranks, Backend& backend) {
  DeviceMemory device, host;
  ranks.Together([&] {
    device = backend.Allocate(2 * kBytes);
    host = backend.AllocateOnHost(2 * kBytes);
  });
  const auto rate = [&](bool uploads, bool downloads) {
    std::vector<double> rates;
    for (int repeat = 0; repeat < kRepeats; ++repeat) {
      const double start = SteadySeconds();
      std::vector<std::unique_ptr<Request>> copies;
      for (int copy = 0; copy < kCopies; ++copy) {
        if (uploads) copies.push_back(backend.StartUpload(host.get(), device.get(), kBytes));
        if (!downloads) continue;
        copies.push_back(backend.StartDownload(device.get() + kBytes, host.get() + kBytes, kBytes));
      }
      for (const std::unique_ptr<Request>& copy : copies) copy->Wait();
      backend.Synchronize();
      // This also starts the ranks' next copies together.
      rates.push_back(ranks.Least(kCopies * kBytes / (SteadySeconds() - start)));
    }
    return Median(rates);
  };
  const double up = rate(/*uploads=*/true, /*downloads=*/false);
  const double down = rate(/*uploads=*/false, /*downloads=*/true);
  return {std::min(up, down), rate(/*uploads=*/true, /*downloads=*/true)};
}

}  // namespace partita
