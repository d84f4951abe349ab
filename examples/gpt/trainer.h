#pragma once

#include <ampengine/ampengine.h>

#include "model/model.h"
#include "run/report.h"
#include "run/settings.h"
#include "step_graph.h"
#include "text/batches.h"

namespace gpt {

/// The model with ampengine's wrappers around it: all of the example that does the training.
class Trainer {
 public:
  Trainer(const Gpt& net, const Settings& settings);

  struct Step {
    torch::Tensor loss;  ///< The ranks' losses add up to the batch's.
    ampengine::StepResult result = {};
    Phases phases = {};
  };

  /// One update on a batch from `Batches`. Unless `timed`, it does not wait for a GPU, and where
  /// the flags allow it replays a CUDA graph.
  Step step(const torch::Tensor& batch, bool timed);
  /// The mean loss of the first `count` batches.
  double evaluate(const Batches& batches, std::int64_t count);

  void save(const std::filesystem::path& file, std::int64_t steps_done) const;
  /// Returns the steps done.
  std::int64_t load(const std::filesystem::path& file);

  [[nodiscard]] const ampengine::AMPOptimizer& optimizer() const { return optimizer_; }
  [[nodiscard]] bool replays_graph() const { return graph_ && graph_->replays(); }

 private:
  using Criterion = decltype(ampengine::AMPCriterion(ampengine::linear_cross_entropy));
  using Wrapped = std::tuple<ampengine::AMPModel<GptImpl>, ampengine::AMPOptimizer, Criterion>;

  Trainer(const Wrapped& wrapped, const Settings& settings);
  Step compute(const torch::Tensor& batch, bool timed);
  [[nodiscard]] std::vector<torch::Tensor> own_pieces(const torch::Tensor& batch) const;
  [[nodiscard]] torch::Tensor loss_of(const torch::Tensor& rows) const;

  ampengine::AMPModel<GptImpl> model_;
  ampengine::AMPOptimizer optimizer_;
  Criterion criterion_;
  ampengine::Schedule schedule_;
  std::int64_t pieces_;
  std::unique_ptr<StepGraph> graph_;  ///< May be null. Its replays read and write the next two.
  torch::Tensor graph_batch_;
  Step graph_step_;
};

}  // namespace gpt
