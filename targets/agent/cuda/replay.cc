// Runs the whole model as one CUDA graph, recorded on the first call with each set of input shapes.
#include <map>

#include "../gpu.h"
#include "device.h"
#include "kernels.h"

namespace edgeship {
namespace {

// Each holds inputs and outputs of its own. They all share the memory for what lies between.
constexpr size_t kMostReplays = 32;

struct Replay {
  std::vector<Tensor> inputs, outputs;
  cuda::Graph graph;
  uint64_t blocks_freed = 0;  // when the graph, which holds addresses, was recorded
};

class CudaGpu final : public Gpu {
 public:
  std::vector<Tensor> Stage(const std::vector<Tensor>& inputs) override {
    std::vector<int64_t> sizes;
    for (const Tensor& input : inputs) sizes.insert(sizes.end(), input->shape, input->shape + input->ndim);
    if (!replays_.contains(sizes)) {
      if (replays_.size() == kMostReplays) replays_.clear();
      Replay replay;
      for (const Tensor& input : inputs) {
        replay.inputs.push_back(Tensor::Empty(input.Shape(), input->dtype, {kDLCUDA, 0}));
      }
      replays_[sizes] = std::move(replay);
    }
    staged_ = &replays_[sizes];
    for (size_t i = 0; i < inputs.size(); ++i) staged_->inputs[i].CopyFrom(inputs[i]);
    return staged_->inputs;
  }

  std::vector<Tensor> Run(const std::function<std::vector<Tensor>()>& run_main) override {
    if (!staged_->graph || staged_->blocks_freed != cuda::BlocksFreed()) {
      staged_->graph = nullptr;
      staged_->outputs.clear();
      staged_->graph = cuda::RecordKernels([&] { staged_->outputs = run_main(); });
      staged_->blocks_freed = cuda::BlocksFreed();
    }
    const cuda::Driver& driver = cuda::Cuda();
    cuda::Check(driver.cuGraphLaunch(staged_->graph.get(), driver.stream), "launching the model");
    cuda::Check(driver.cuStreamSynchronize(driver.stream), "running the model");
    return staged_->outputs;
  }

 private:
  std::map<std::vector<int64_t>, Replay> replays_;
  Replay* staged_ = nullptr;
};

}  // namespace

std::unique_ptr<Gpu> OpenGpu(const Manifest& manifest) {
  cuda::LoadKernels(manifest);
  return std::make_unique<CudaGpu>();
}

}  // namespace edgeship
