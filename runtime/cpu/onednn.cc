#include "runtime/cpu/onednn.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <omp.h>

#include <algorithm>
#include <array>
#include <dnnl.hpp>
#include <map>
#include <string>
#include <vector>

#include "graph/error.h"

namespace partita::cpu {
namespace {

using dnnl::memory;

// Below this many multiply-adds, a second thread costs more than it saves.
constexpr double kLeastParallelWork = 1 << 20;

// oneDNN takes its thread count from the caller's OpenMP setting, both to plan and to run.
class ThreadScope {
 public:
  explicit ThreadScope(int threads) : before_(omp_get_max_threads()) {
    omp_set_num_threads(threads);
  }
  ThreadScope(const ThreadScope&) = delete;
  ~ThreadScope() { omp_set_num_threads(before_); }

 private:
  int before_;
};

dnnl::primitive_attr UserScratchpad() {
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  return attributes;
}

memory::data_type DataTypeOf(DType dtype) {
  return dtype == DType::kBFloat16 ? memory::data_type::bf16 : memory::data_type::f32;
}

// One of a primitive's arguments, and how the caller holds it.
struct Argument {
  int id;
  memory::desc layout;
};

// A primitive with two inputs and an output. Operands that it wants in another layout are
// reordered through the workspace.
class Operation {
 public:
  Operation(const dnnl::primitive_desc& description, const std::array<Argument, 3>& arguments)
      : engine_(description.get_engine()), stream_(engine_), threads_(omp_get_max_threads()) {
    std::array<memory, 3> used;
    std::vector<dnnl_exec_arg_t> bound;
    for (size_t i = 0; i < arguments.size(); ++i) {
      const auto& [id, layout] = arguments[i];
      operands_[i] = memory(layout, engine_, DNNL_MEMORY_NONE);
      const memory::desc wanted = description.query_md(dnnl::query::exec_arg_md, id);
      used[i] = wanted == layout ? operands_[i] : InWorkspace(wanted);
      bound.push_back({id, used[i].get()});
    }
    AddReorder(operands_[0], used[0]);
    AddReorder(operands_[1], used[1]);
    AddStep(description, bound);
    AddReorder(used[2], operands_[2]);
  }

  int64_t workspace_bytes() const { return layout_.bytes() + scratchpad_bytes_; }

  void Run(Inputs inputs, Outputs outputs, void* workspace) {
    const ThreadScope scope(threads_);
    operands_[0].set_data_handle(const_cast<void*>(inputs[0]));
    operands_[1].set_data_handle(const_cast<void*>(inputs[1]));
    operands_[2].set_data_handle(outputs[0]);
    for (const auto& [buffer, slot] : buffers_) buffer.set_data_handle(slot.In(workspace));
    for (const Step& step : steps_) {
      step.scratchpad.set_data_handle(Slot<std::byte>{layout_.bytes()}.In(workspace));
      // The C++ call would build a map of the arguments each time.
      dnnl::error::wrap_c_api(dnnl_primitive_execute(step.primitive.get(), stream_.get(),
                                                     step.arguments.size(), step.arguments.data()),
                              "oneDNN could not run a primitive");
    }
    stream_.wait();
  }

 private:
  struct Step {
    dnnl::primitive primitive;
    memory scratchpad;  // The steps' scratchpads overlap, after the buffers.
    std::vector<dnnl_exec_arg_t> arguments;
  };

  memory InWorkspace(const memory::desc& layout) {
    const memory buffer(layout, engine_, DNNL_MEMORY_NONE);
    buffers_.emplace_back(buffer, layout_.Add<std::byte>(layout.get_size()));
    return buffer;
  }

  void AddStep(const dnnl::primitive_desc_base& description,
               std::vector<dnnl_exec_arg_t> arguments) {
    const memory scratchpad(description.scratchpad_desc(), engine_, DNNL_MEMORY_NONE);
    const int64_t bytes = description.scratchpad_desc().get_size();
    if (bytes > 0) arguments.push_back({DNNL_ARG_SCRATCHPAD, scratchpad.get()});
    scratchpad_bytes_ = std::max(scratchpad_bytes_, bytes);
    steps_.push_back({dnnl::primitive(description.get()), scratchpad, std::move(arguments)});
  }

  void AddReorder(const memory& from, const memory& to) {
    if (from == to) return;
    AddStep(dnnl::reorder::primitive_desc(from, to, UserScratchpad()),
            {{DNNL_ARG_FROM, from.get()}, {DNNL_ARG_TO, to.get()}});
  }

  dnnl::engine engine_;
  dnnl::stream stream_;
  int threads_;
  std::array<memory, 3> operands_;
  std::vector<std::pair<memory, Slot<std::byte>>> buffers_;
  std::vector<Step> steps_;
  WorkspaceLayout layout_;
  int64_t scratchpad_bytes_ = 0;
};

// oneDNN lists an image's channels second, whatever its layout.
memory::desc ChannelsLastImage(Shape shape, memory::data_type type) {
  constexpr std::array kTags = {memory::format_tag::nwc, memory::format_tag::nhwc,
                                memory::format_tag::ndhwc};
  std::rotate(shape.begin() + 1, shape.end() - 1, shape.end());
  return {shape, type, kTags[shape.size() - 3]};
}

// Images are used where they lie, and only the weight is reordered.
Operation MakeConvolution(const Convolution& convolution, const dnnl::engine& engine) {
  Shape w_shape = convolution.w;
  if (const int64_t groups = convolution.x.back() / w_shape[1]; groups > 1) {
    w_shape[0] /= groups;
    w_shape.insert(w_shape.begin(), groups);
  }
  const memory::data_type type = DataTypeOf(convolution.dtype);
  const memory::desc x = ChannelsLastImage(convolution.x, type);
  const memory::desc y = ChannelsLastImage(convolution.y, type);
  const memory::desc w(w_shape, type, memory::format_tag::any);
  const memory::desc stored_w(w_shape, type, RowMajorStrides(w_shape));

  constexpr auto kDirect = dnnl::algorithm::convolution_direct;
  const Shape& strides = convolution.window.Ints("strides");
  const Shape& before = convolution.window.Ints("pads_before");
  const Shape& after = convolution.window.Ints("pads_after");
  Shape gaps = convolution.window.Ints("dilations");
  for (int64_t& gap : gaps) --gap;

  const dnnl::convolution_forward::primitive_desc forward(engine, dnnl::prop_kind::forward_training,
                                                          kDirect, x, w, y, strides, gaps, before,
                                                          after, UserScratchpad());
  if (convolution.pass == Convolution::kForward) {
    return {forward,
            {Argument{DNNL_ARG_SRC, x}, Argument{DNNL_ARG_WEIGHTS, stored_w},
             Argument{DNNL_ARG_DST, y}}};
  }
  if (convolution.pass == Convolution::kInputGradient) {
    const dnnl::convolution_backward_data::primitive_desc backward(
        engine, kDirect, x, w, y, strides, gaps, before, after, forward, UserScratchpad());
    return {backward,
            {Argument{DNNL_ARG_DIFF_DST, y}, Argument{DNNL_ARG_WEIGHTS, stored_w},
             Argument{DNNL_ARG_DIFF_SRC, x}}};
  }
  const dnnl::convolution_backward_weights::primitive_desc backward(
      engine, kDirect, x, w, y, strides, gaps, before, after, forward, UserScratchpad());
  return {backward,
          {Argument{DNNL_ARG_DIFF_DST, y}, Argument{DNNL_ARG_SRC, x},
           Argument{DNNL_ARG_DIFF_WEIGHTS, stored_w}}};
}

}  // namespace

// A model repeats its layers, and making a primitive means generating its code.
class PrimitiveCache {
 public:
  // `make(engine)` returns the Operation that `key` describes, which does `work` multiply-adds.
  template <typename Make>
  std::unique_ptr<Kernel> Prepare(const std::string& key, double work, int threads,
                                  const Make& make) {
    std::shared_ptr<Operation>& operation = operations_[key];
    if (operation == nullptr) {
      const ThreadScope scope(work < kLeastParallelWork ? 1 : threads);
      try {
        operation = std::make_shared<Operation>(make(engine_));
      } catch (const dnnl::error& error) {
        throw InputError("oneDNN cannot run {}: {}", key, error.what());
      }
    }
    return MakeKernel(operation->workspace_bytes(),
                      [operation](Inputs inputs, Outputs outputs, void* workspace) {
                        operation->Run(inputs, outputs, workspace);
                      });
  }

 private:
  dnnl::engine engine_{dnnl::engine::kind::cpu, 0};
  std::map<std::string, std::shared_ptr<Operation>> operations_;
};

std::shared_ptr<PrimitiveCache> MakePrimitiveCache() { return std::make_shared<PrimitiveCache>(); }

bool OneDnnServes(DType dtype) {
  // Each instruction set's flag includes those of the sets that it extends.
  constexpr unsigned kBf16 = dnnl_cpu_isa_avx512_core_bf16;
  return dtype == DType::kFloat32 ||
         (dtype == DType::kBFloat16 && (dnnl_get_effective_cpu_isa() & kBf16) == kBf16);
}

std::unique_ptr<Kernel> PrepareGemm(const Gemm& gemm, const Context& context) {
  const auto matrices = [&](int64_t rows, int64_t columns, bool transposed) {
    return memory::desc({gemm.batch, rows, columns}, DataTypeOf(gemm.dtype),
                        transposed ? memory::format_tag::acb : memory::format_tag::abc);
  };
  const std::string key = fmt::format(
      "{} {} products of [{},{}]{} and [{},{}]{}", gemm.batch, NameOf(gemm.dtype), gemm.m, gemm.k,
      gemm.transpose_a ? "'" : "", gemm.k, gemm.n, gemm.transpose_b ? "'" : "");
  const double work = static_cast<double>(gemm.batch) * gemm.m * gemm.n * gemm.k;
  return context.primitives->Prepare(key, work, context.threads, [&](const dnnl::engine& engine) {
    const memory::desc a = matrices(gemm.m, gemm.k, gemm.transpose_a);
    const memory::desc b = matrices(gemm.k, gemm.n, gemm.transpose_b);
    const memory::desc c = matrices(gemm.m, gemm.n, false);
    return Operation(dnnl::matmul::primitive_desc(engine, a, b, c, UserScratchpad()),
                     {{{DNNL_ARG_SRC, a}, {DNNL_ARG_WEIGHTS, b}, {DNNL_ARG_DST, c}}});
  });
}

std::unique_ptr<Kernel> PrepareConvolution(const Convolution& convolution, const Context& context) {
  const auto& [pass, dtype, x, w, y, window] = convolution;
  const std::string key =
      fmt::format("pass {} of a {} convolution of {} by {} with {}", static_cast<int>(pass),
                  NameOf(dtype), x, w, window.ToString());
  const double work = static_cast<double>(NumElements(y)) * NumElements(w) / w[0];
  return context.primitives->Prepare(key, work, context.threads, [&](const dnnl::engine& engine) {
    return MakeConvolution(convolution, engine);
  });
}

}  // namespace partita::cpu
