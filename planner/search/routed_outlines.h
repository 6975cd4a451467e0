#pragma once

#include <vector>

#include "planner/search/candidate.h"

namespace partita {

// For a model with routed experts: the outline on meshes that suit its micro-batches, without
// overlap of the exchange and, where that can gain, with it.
std::vector<Outline> RoutedOutlines(SearchSpace& space, Outline outline);

// The outlines worth interleaving: 1F1B on the stages of the best two pipelines, with their
// micro-batches or smaller ones.
std::vector<Outline> RoutedNeighbours(SearchSpace& space, const std::vector<Candidate>& candidates);

// Whether a rank would get so few tokens that a row spans nodes for no reason but the small
// micro-batch.
bool IsSpreadTooThin(const SearchSpace& space, const Outline& outline);

// Meshes near the one that a stage of the candidate chose, which share each row among more ranks.
// They let the experts and their inner width be split at once.
std::vector<MeshOption> FinerRoutedMeshes(SearchSpace& space, const Candidate& candidate,
                                          int stage);

// Spends the memory that a plan has left on its exchanges' capacity, up to twice the even share.
Assessment WithMostCapacity(const PlanRequest& request, Assessment assessment);

}  // namespace partita
