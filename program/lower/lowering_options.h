#pragma once

namespace partita {

// What shapes a program besides its graph and its plan.
struct LoweringOptions {
  // Stores every computed tensor and every gradient, and not only the graph's outputs.
  bool store_everything = false;
  bool fuse = true;   // See fusion/fusion.h.
  bool tf32 = false;  // GPUs may round the factors of float32 products to TF32.
  bool deterministic =
      false;  // Every kernel gives the same bits in every run, on one model of GPU.
};

}  // namespace partita
