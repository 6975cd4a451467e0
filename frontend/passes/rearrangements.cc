#include <algorithm>
#include <utility>

#include "frontend/passes/rules.h"
#include "ops_info/ops/functions.h"

namespace partita::frontend {
namespace {

// Longer runs do not arise, as each is shortened when its last node is visited.
constexpr size_t kMaxRun = 5;

// Any run of Reshapes and Transposes reads its source as nested loops; these are outermost first.
struct Loop {
  int64_t extent = 1;
  int64_t stride = 0;
};
using Loops = std::vector<Loop>;

Loops Coalesced(const Loops& loops) {
  Loops result;
  for (const Loop& loop : loops) {
    if (loop.extent == 1) continue;
    if (!result.empty() && result.back().stride == loop.extent * loop.stride) {
      result.back() = {result.back().extent * loop.extent, loop.stride};
    } else {
      result.push_back(loop);
    }
  }
  return result;
}

// The loops that make up each dimension of `shape`, if it cuts them evenly.
std::optional<std::vector<Loops>> ByDimension(Loops loops, const Shape& shape) {
  std::vector<Loops> dims;
  auto next = loops.begin();
  for (int64_t rest : shape) {
    Loops& dim = dims.emplace_back();
    while (rest > 1) {
      const int64_t taken = std::min(rest, next->extent);
      if (rest % taken != 0 || next->extent % taken != 0) return std::nullopt;
      rest /= taken;
      next->extent /= taken;
      dim.push_back({taken, next->stride * next->extent});
      if (next->extent == 1) ++next;
    }
  }
  return dims;
}

std::optional<Loops> LoopsOf(std::span<const Site> run) {
  Loops loops = Coalesced({{SizeOf(run[0].inputs[0]), 1}});
  for (const Site& site : run) {
    if (site.op != "Transpose") continue;
    const std::optional<std::vector<Loops>> dims = ByDimension(loops, site.inputs[0].shape());
    if (!dims) return std::nullopt;
    loops.clear();
    for (const int64_t d : site.attributes.Ints("perm")) {
      loops.insert(loops.end(), (*dims)[d].begin(), (*dims)[d].end());
    }
    loops = Coalesced(loops);
  }
  return loops;
}

// A Reshape to `shape`, a Transpose, and a Reshape to the result's shape.
struct Recipe {
  Shape shape;
  std::vector<int64_t> permutation;
};

Recipe RecipeFor(const Loops& loops) {
  std::vector<int64_t> by_stride = Ascending(loops.size());
  std::ranges::stable_sort(by_stride, std::greater(), [&](int64_t i) { return loops[i].stride; });
  Recipe recipe{.permutation = by_stride};
  for (size_t d = 0; d < loops.size(); ++d) {
    recipe.shape.push_back(loops[by_stride[d]].extent);
    recipe.permutation[by_stride[d]] = d;
  }
  return recipe;
}

// A recipe that starts from `from` itself, with dimensions of 1 where `to` has them.
std::optional<Recipe> RecipeKeepingSource(const Loops& loops, const Shape& from, const Shape& to) {
  const Shape strides = RowMajorStrides(from);
  Recipe recipe{.shape = from};
  for (const Loop& loop : loops) {
    int64_t covered = 1;
    for (int64_t d = 0; d < std::ssize(from); ++d) {
      if (from[d] > 1 && strides[d] >= loop.stride && strides[d] < loop.stride * loop.extent) {
        recipe.permutation.push_back(d);
        covered *= from[d];
      }
    }
    if (covered != loop.extent) return std::nullopt;
  }
  size_t place = 0;
  for (int64_t d = 0; d < std::ssize(from); ++d) {
    if (from[d] != 1) continue;
    while (place < recipe.permutation.size() && (place >= to.size() || to[place] != 1)) ++place;
    recipe.permutation.insert(recipe.permutation.begin() + place++, d);
  }
  return recipe;
}

Recipe BestRecipe(const Loops& loops, const Shape& from, const Shape& to) {
  if (std::optional<Recipe> recipe = RecipeKeepingSource(loops, from, to)) return *recipe;
  const std::optional<std::vector<Loops>> dims = ByDimension(loops, to);
  if (!dims) return RecipeFor(loops);
  Loops cut;
  for (const Loops& dim : *dims) {
    if (dim.empty()) cut.emplace_back();
    cut.insert(cut.end(), dim.begin(), dim.end());
  }
  return RecipeFor(cut);
}

Replacement Shorten(std::span<const Site> run) {
  const std::optional<Loops> loops = LoopsOf(run);
  if (!loops) return {};
  const Value source = run[0].inputs[0];
  const Shape to = run.back().outputs[0].shape();
  // Copies count before nodes.
  const std::pair<int64_t, int64_t> cost = {std::ranges::count(run, "Transpose", &Site::op),
                                            run.size()};
  if (loops->size() <= 1) {
    if (cost <= decltype(cost){0, source.shape() != to}) return {};
    return {Reshape(source, to)};
  }
  const Recipe recipe = BestRecipe(*loops, source.shape(), to);
  Shape transposed;
  for (const int64_t d : recipe.permutation) transposed.push_back(recipe.shape[d]);
  if (cost <= decltype(cost){1, 1 + (recipe.shape != source.shape()) + (transposed != to)}) {
    return {};
  }
  return {Reshape(Transpose(Reshape(source, recipe.shape), recipe.permutation), to)};
}

}  // namespace

Replacement ShortenRearrangements(Rewriter& rewriter, const Site& site) {
  std::vector<Site> run;
  std::optional<Site> link = site;
  while (link && (link->op == "Reshape" || link->op == "Transpose") && run.size() < kMaxRun) {
    run.insert(run.begin(), *link);
    link = ProducerOf(link->inputs[0]);
  }
  for (size_t first = 0; first < run.size(); ++first) {
    Replacement shorter = Shorten(std::span(run).subspan(first));
    if (!shorter.empty()) return shorter;
  }
  return {};
}

}  // namespace partita::frontend
