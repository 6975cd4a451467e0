#include "cost_model/resharding.h"

#include <algorithm>
#include <array>
#include <bit>
#include <boost/graph/compressed_sparse_row_graph.hpp>
#include <boost/graph/dijkstra_shortest_paths_no_color_map.hpp>
#include <boost/property_map/function_property_map.hpp>
#include <boost/range/iterator_range.hpp>
#include <limits>
#include <unordered_map>
#include <utility>

#include "cost_model/kernel_cost.h"

namespace partita {
namespace {

constexpr double kNever = std::numeric_limits<double>::infinity();
// With more layouts than this, paths split only the factors that their two ends do.
constexpr int64_t kMostLayouts = 250;
// Added to every move, so that free links and kernels still give the shortest path.
constexpr double kMoveToll = 1e-15;

bool HasFewLayouts(const FactoredType& type, const Mesh& mesh) {
  int64_t layouts = 1;
  for (int axis = 0; axis < mesh.axes(); ++axis) layouts *= type.factors.size() + 2;
  return layouts <= kMostLayouts;
}

uint32_t SplitFactors(Layout layout) {
  uint32_t factors = 0;
  for (int axis = 0; axis < kMaxAxes; ++axis) {
    if (layout.At(axis) >= 0) factors |= 1U << layout.At(axis);
  }
  return factors;
}

// Paths only ever reduce, so axes that are to become partial do so in a last move.
Move LastToPartial(Layout from, Layout to) {
  Move move{MoveKind::kToPartial, to.PartialAxes() & ~from.PartialAxes(), to, to};
  for (int axis = 0; axis < kMaxAxes; ++axis) {
    if (move.axes & Only(axis)) move.from = move.from.With(axis, Layout::kReplicated);
  }
  return move;
}

std::vector<Move> MovesFrom(Layout from, const Mesh& mesh, const std::vector<int>& factors) {
  std::vector<Move> moves;
  for (int axis = 0; axis < mesh.axes(); ++axis) {
    const int use = from.At(axis);
    if (use >= 0 && !from.IsInnermost(axis)) continue;
    if (use >= 0) {
      moves.push_back(
          {MoveKind::kAllGather, Only(axis), from, from.With(axis, Layout::kReplicated)});
    }
    const MoveKind kind = use >= 0                  ? MoveKind::kAllToAll
                          : use == Layout::kPartial ? MoveKind::kReduceScatter
                                                    : MoveKind::kSlice;
    for (const int factor : factors) {
      if (factor != use) moves.push_back({kind, Only(axis), from, from.With(axis, factor)});
    }
  }
  const AxisSet partial = from.PartialAxes();
  for (AxisSet axes = partial; axes != 0; axes = (axes - 1) & partial) {
    Layout to = from;
    for (int axis = 0; axis < mesh.axes(); ++axis) {
      if (axes & Only(axis)) to = to.With(axis, Layout::kReplicated);
    }
    moves.push_back({MoveKind::kAllReduce, axes, from, to});
  }
  return moves;
}

Move Permutation(Layout from, Layout to) {
  Move move{MoveKind::kPermute, 0, from, to};
  for (int axis = 0; axis < kMaxAxes; ++axis) {
    for (const int factor : {from.At(axis), to.At(axis)}) {
      if (factor >= 0 && from.AxesOf(factor) != to.AxesOf(factor)) move.axes |= Only(axis);
    }
  }
  return move;
}

// Whether the pieces that `axis` cuts lie one after another in the uncut shard.
bool PiecesAreContiguous(const FactoredType& type, Layout split, AxisSet axis, const Site& site) {
  const int factor = split.At(std::countr_zero(axis));
  const FactoredType outer{
      DType::kBool, type.rank, {type.factors.begin(), type.factors.begin() + factor}};
  return LocalBytes(outer, split, site) == 1;
}

}  // namespace

std::optional<TrafficKind> TrafficOf(MoveKind kind) {
  switch (kind) {
    case MoveKind::kAllGather: return TrafficKind::kAllGather;
    case MoveKind::kReduceScatter: return TrafficKind::kReduceScatter;
    case MoveKind::kAllReduce: return TrafficKind::kAllReduce;
    case MoveKind::kAllToAll:
    case MoveKind::kPermute: return TrafficKind::kAllToAll;
    default: return std::nullopt;
  }
}

class Resharder::Routes {
 public:
  Routes(const Resharder& resharder, const FactoredType& type, uint32_t allowed_factors) {
    const Mesh& mesh = resharder.links().mesh;
    std::vector<int> factors;
    for (int f = 0; f < std::ssize(type.factors); ++f) {
      if (allowed_factors & (1U << f)) factors.push_back(f);
    }
    // Every layout can be reached from the one that is partial everywhere.
    Layout all_partial;
    for (int axis = 0; axis < mesh.axes(); ++axis)
      all_partial = all_partial.With(axis, Layout::kPartial);
    std::vector<Layout> layouts = {all_partial};
    index_[all_partial.bits()] = 0;
    std::vector<Move> moves;
    std::map<std::vector<int>, std::vector<Layout>> cut_alike;
    for (size_t i = 0; i < layouts.size(); ++i) {
      const Layout from = layouts[i];
      pieces_.push_back(mesh.SizeAlong(from.SplitAxes()));
      for (const Move& move : MovesFrom(from, mesh, factors)) {
        if (index_.emplace(move.to.bits(), layouts.size()).second) layouts.push_back(move.to);
        moves.push_back(move);
      }
      std::vector<int> cuts = {static_cast<int>(from.PartialAxes())};
      for (const int f : factors) cuts.push_back(CutsOf(from, f, mesh));
      for (const Layout other : cut_alike[cuts]) {
        moves.insert(moves.end(), {Permutation(from, other), Permutation(other, from)});
      }
      cut_alike[cuts].push_back(from);
    }
    std::vector<std::pair<int, int>> ends;
    std::vector<Edge> edges;
    for (const Move& move : moves) {
      ends.emplace_back(IndexOf(move.from), IndexOf(move.to));
      edges.push_back({move, resharder.Seconds(type, move) + kMoveToll});
    }
    graph_ = MoveGraph(boost::edges_are_unsorted_multi_pass, ends.begin(), ends.end(),
                       edges.begin(), layouts.size());
    trees_.resize(layouts.size());
    seconds_.resize(layouts.size());
  }

  int IndexOf(Layout layout) const { return index_.at(layout.bits()); }

  double Seconds(Layout from, Layout to) { return Seconds(IndexOf(from), IndexOf(to)); }
  double Seconds(int from, int to) {
    seconds_[from].resize(pieces_.size(), -1);
    double& known = seconds_[from][to];
    return known >= 0 ? known : known = TreeFor(from, to).seconds[to];
  }

  std::vector<Move> Path(Layout from, Layout to) {
    const Tree& tree = TreeFor(IndexOf(from), IndexOf(to));
    std::vector<Move> path;
    for (size_t at = IndexOf(to); tree.previous[at] != at; at = tree.previous[at]) {
      const Edge* cheapest = nullptr;
      for (const auto edge : boost::make_iterator_range(out_edges(tree.previous[at], graph_))) {
        if (target(edge, graph_) != at) continue;
        if (cheapest == nullptr || graph_[edge].seconds < cheapest->seconds)
          cheapest = &graph_[edge];
      }
      PARTITA_CHECK(cheapest != nullptr);
      path.insert(path.begin(), cheapest->move);
    }
    return path;
  }

 private:
  struct Edge {
    Move move;
    double seconds = 0;
  };
  using MoveGraph = boost::compressed_sparse_row_graph<boost::directedS, boost::no_property, Edge>;

  // The cheapest paths from one layout, through layouts of at least `fewest_pieces`.
  struct Tree {
    int fewest_pieces = 1;
    std::vector<double> seconds;
    std::vector<size_t> previous;
  };

  const Tree& TreeFor(int from, int to) {
    const Tree& bounded = Search(from, std::min(pieces_[from], pieces_[to]));
    return bounded.seconds[to] < kNever ? bounded : Search(from, 1);
  }

  const Tree& Search(int from, int fewest_pieces) {
    const auto known = std::ranges::find(trees_[from], fewest_pieces, &Tree::fewest_pieces);
    if (known != trees_[from].end()) return *known;
    Tree& tree = trees_[from].emplace_back(fewest_pieces, std::vector<double>(pieces_.size()),
                                           std::vector<size_t>(pieces_.size()));
    using EdgeId = MoveGraph::edge_descriptor;
    const auto weights = boost::make_function_property_map<EdgeId, double>([&](EdgeId edge) {
      return pieces_[target(edge, graph_)] < fewest_pieces ? kNever : graph_[edge].seconds;
    });
    boost::dijkstra_shortest_paths_no_color_map(graph_, from,
                                                boost::weight_map(weights)
                                                    .distance_map(tree.seconds.data())
                                                    .predecessor_map(tree.previous.data())
                                                    .distance_inf(kNever));
    return tree;
  }

  std::unordered_map<uint64_t, int> index_;
  std::vector<int> pieces_;  // For each layout, how many different shards it has.
  MoveGraph graph_;
  std::vector<std::vector<Tree>> trees_;
  std::vector<std::vector<double>> seconds_;  // From and to; negative until it is asked for.
};

Resharder::Resharder(const Cluster& cluster, MeshLinks links, int64_t rows)
    : cluster_(cluster), links_(std::move(links)), rows_(rows) {}

Resharder::~Resharder() = default;

Resharder::Routes& Resharder::RoutesOf(const FactoredType& type, Layout from, Layout to) {
  const uint32_t factors =
      HasFewLayouts(type, links_.mesh) ? ~0U : SplitFactors(from) | SplitFactors(to);
  std::unique_ptr<Routes>& routes = routes_[type][factors];
  if (!routes) routes = std::make_unique<Routes>(*this, type, factors);
  return *routes;
}

std::vector<Move> Resharder::Path(const FactoredType& type, Layout from, Layout to) {
  const Move last = LastToPartial(from, to);
  std::vector<Move> path;
  if (from != last.from) path = RoutesOf(type, from, to).Path(from, last.from);
  if (last.axes != 0) path.push_back(last);
  return path;
}

double Resharder::Seconds(const FactoredType& type, Layout from, Layout to) {
  const Move last = LastToPartial(from, to);
  return (from == last.from ? 0 : RoutesOf(type, from, to).Seconds(from, last.from)) +
         (last.axes == 0 ? 0 : Seconds(type, last));
}

std::vector<double> Resharder::Seconds(const FactoredType& type, const std::vector<Layout>& from,
                                       const std::vector<Layout>& to) {
  std::vector<double> seconds(from.size() * to.size());
  Routes* const common =
      HasFewLayouts(type, links_.mesh) && !seconds.empty() ? &RoutesOf(type, {}, {}) : nullptr;
  std::vector<std::pair<AxisSet, int>> sources;  // Partial axes, and the place among the routes.
  for (const Layout layout : from)
    sources.emplace_back(layout.PartialAxes(), common != nullptr ? common->IndexOf(layout) : 0);
  for (size_t j = 0; j < to.size(); ++j) {
    const AxisSet partial = to[j].PartialAxes();
    const double to_partial = partial == 0 ? 0 : Seconds(type, LastToPartial({}, to[j]));
    // The last move, and where it starts, depend only on which of those axes are partial already.
    std::array<std::optional<std::pair<Move, int>>, 1 << kMaxAxes> endings;
    for (size_t i = 0; i < from.size(); ++i) {
      auto& ending = endings[sources[i].first & partial];
      if (!ending) {
        const Move last = LastToPartial(from[i], to[j]);
        ending.emplace(last, common != nullptr ? common->IndexOf(last.from) : 0);
      }
      const auto& [last, target] = *ending;
      double& entry = seconds[i * to.size() + j] = last.axes == 0 ? 0 : to_partial;
      if (from[i] == last.from) continue;
      entry += common != nullptr ? common->Seconds(sources[i].second, target)
                                 : RoutesOf(type, from[i], to[j]).Seconds(from[i], last.from);
    }
  }
  return seconds;
}

DType Resharder::CarriedType(const FactoredType& type, const Move& move) const {
  // As many as Megatron's tensor parallelism sums in 16 bits.
  constexpr int kMostNarrowTerms = 8;
  const bool sums = move.kind == MoveKind::kAllReduce || move.kind == MoveKind::kReduceScatter;
  const bool widens =
      sums && IsHalf(type.dtype) &&
      (!type.Has(Role::kBatch) || links_.mesh.SizeAlong(move.axes) > kMostNarrowTerms);
  return widens ? AccumulatorOf(type.dtype) : type.dtype;
}

double Resharder::Seconds(const FactoredType& type, const Move& move) const {
  const double before = LocalBytes(type, move.from, site());
  const double after = LocalBytes(type, move.to, site());
  const auto copy = [&](double bytes) { return MemorySeconds(links_.device, 2 * bytes); };
  const std::optional<TrafficKind> traffic = TrafficOf(move.kind);
  if (!traffic) return copy(after);

  const int64_t growth = SizeOf(CarriedType(type, move)) / SizeOf(type.dtype);
  double seconds = TrafficSeconds(cluster_, *traffic, links_.spreads[move.axes],
                                  growth * std::max(before, after));
  if (growth > 1) {
    seconds += MemorySeconds(links_.device, (1 + growth) * before) +
               MemorySeconds(links_.device, (1 + growth) * after);
  }
  if (move.kind == MoveKind::kReduceScatter || move.kind == MoveKind::kAllToAll) {
    seconds += PiecesAreContiguous(type, move.to, move.axes, site()) ? 0 : copy(before);
  }
  if (move.kind == MoveKind::kAllGather || move.kind == MoveKind::kAllToAll) {
    seconds += PiecesAreContiguous(type, move.from, move.axes, site()) ? 0 : copy(after);
  }
  return seconds;
}

double Resharder::LatencySeconds(const std::vector<Move>& path) const {
  double seconds = 0;
  for (const Move& move : path) {
    const std::optional<TrafficKind> traffic = TrafficOf(move.kind);
    if (traffic) seconds += TrafficSeconds(cluster_, *traffic, links_.spreads[move.axes], 0);
  }
  return seconds;
}

double Resharder::SentBytes(const FactoredType& type, const Move& move) const {
  const std::optional<TrafficKind> traffic = TrafficOf(move.kind);
  if (!traffic) return 0;
  const Layout fuller = move.kind == MoveKind::kAllGather ? move.to : move.from;
  return partita::SentBytes(*traffic, links_.mesh.SizeAlong(move.axes),
                            LocalBytes(type.As(CarriedType(type, move)), fuller, site()));
}

}  // namespace partita
