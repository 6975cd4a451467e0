#include "runtime/shard_overlap.h"

#include <algorithm>
#include <cstring>

namespace partita {
namespace {

constexpr int64_t kElementsAtOnce = 1 << 20;

// Consecutive indices along one dimension.
struct IndexRun {
  int64_t begin = 0;
  int64_t size = 0;
};

std::vector<IndexRun> RunsOf(const std::vector<Span>& spans) {
  std::vector<IndexRun> runs = {{0, 1}};
  for (const Span& span : spans) {
    std::vector<IndexRun> finer;
    for (const IndexRun& run : runs) {
      if (span.size == span.extent) {
        finer.push_back({run.begin * span.extent, run.size * span.extent});
        continue;
      }
      for (int64_t outer = run.begin; outer < run.begin + run.size; ++outer)
        finer.push_back({outer * span.extent + span.begin, span.size});
    }
    runs = std::move(finer);
  }
  return runs;
}

struct Scatter {
  // `from` and `to` are the row-major indices of the two along the dimensions before `dim`.
  int64_t Copy(size_t dim, int64_t from, int64_t to) const {
    int64_t count = 0;
    for (const CommonRun& match : matches[dim]) {
      const int64_t first_from = from * source.shape()[dim] + match.from - box.dims[dim][0].begin;
      const int64_t first_to = to * target.shape()[dim] + match.to;
      if (dim + 1 < matches.size()) {
        for (int64_t i = 0; i < match.size; ++i)
          count += Copy(dim + 1, first_from + i, first_to + i);
        continue;
      }
      const int64_t size = SizeOf(target.dtype());
      std::memcpy(target.data() + first_to * size, source.data() + first_from * size,
                  match.size * size);
      count += match.size;
    }
    return count;
  }

  const std::vector<std::vector<CommonRun>>& matches;
  const Shard& box;
  const Array& source;
  const Array& target;
};

}  // namespace

std::vector<CommonRun> CommonRuns(const std::vector<Span>& from_spans,
                                  const std::vector<Span>& to_spans) {
  const std::vector<IndexRun> from = RunsOf(from_spans), to = RunsOf(to_spans);
  std::vector<CommonRun> matches;
  int64_t from_place = 0, to_place = 0;
  for (auto a = from.begin(), b = to.begin(); a != from.end() && b != to.end();) {
    const int64_t begin = std::max(a->begin, b->begin);
    const int64_t end = std::min(a->begin + a->size, b->begin + b->size);
    if (begin < end)
      matches.push_back({from_place + begin - a->begin, to_place + begin - b->begin, end - begin});
    if (end == a->begin + a->size) {
      from_place += (a++)->size;
    } else {
      to_place += (b++)->size;
    }
  }
  return matches;
}

int64_t CopyCommon(const Shard& stored, const std::function<Array(const Shard& box)>& read,
                   const Shard& wanted, const Array& values) {
  Shard box = Shard::Whole(stored.LocalShape());
  if (box.dims.empty()) {
    std::memcpy(values.data(), read(box).CastTo(values.dtype()).data(), values.bytes());
    return 1;
  }
  std::vector<std::vector<CommonRun>> matches;
  for (size_t dim = 0; dim < box.dims.size(); ++dim) {
    const auto& along = matches.emplace_back(CommonRuns(stored.dims[dim], wanted.dims[dim]));
    if (along.empty()) return 0;
    box.dims[dim][0].begin = along.front().from;
    box.dims[dim][0].size = along.back().from + along.back().size - along.front().from;
  }
  Span& rows = box.dims[0][0];
  const int64_t most_rows =
      std::max<int64_t>(kElementsAtOnce / (NumElements(box.LocalShape()) / rows.size), 1);
  int64_t count = 0;
  for (const CommonRun& match : std::vector(matches[0])) {
    for (int64_t done = 0; done < match.size; done += most_rows) {
      rows.begin = match.from + done;
      rows.size = std::min(most_rows, match.size - done);
      matches[0] = {{rows.begin, match.to + done, rows.size}};
      count += Scatter{matches, box, read(box).CastTo(values.dtype()), values}.Copy(0, 0, 0);
    }
  }
  return count;
}

}  // namespace partita
