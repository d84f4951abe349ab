#pragma once

#include <ampengine/ampengine.h>

#include "ampengine/lm/data/batches.h"
#include "ampengine/lm/model/model.h"
#include "run/report.h"
#include "run/settings.h"
#include "step_graph.h"

namespace gpt {

/// The model with ampengine's wrappers around it: all of the example that does the training.
class Trainer {
 public:
  /// `packed` tells whether the batches will be of packed samples.
  Trainer(const lm::Model& net, const Settings& settings, bool packed);

  struct Step {
    torch::Tensor loss;  ///< The ranks' losses add up to the batch's.
    ampengine::StepResult result = {};
    Phases phases = {};
  };

  /// One update on a batch from `Batches`. Unless `timed`, it does not wait for a GPU, and where
  /// the flags allow it replays a CUDA graph.
  Step step(const lm::Batch& batch, bool timed);
  /// The mean loss of that many rows, or of all if there are fewer.
  double evaluate(const lm::Batches& batches, std::int64_t most_rows);

  void save(const std::filesystem::path& file, std::int64_t steps_done) const;
  /// Returns the steps done.
  std::int64_t load(const std::filesystem::path& file);

  [[nodiscard]] const ampengine::AMPOptimizer& optimizer() const { return optimizer_; }
  [[nodiscard]] bool replays_graph() const { return graph_ && graph_->replays(); }

 private:
  using Criterion = decltype(ampengine::AMPCriterion(ampengine::linear_cross_entropy));
  using Wrapped =
      std::tuple<ampengine::AMPModel<lm::LanguageModel>, ampengine::AMPOptimizer, Criterion>;

  Trainer(const Wrapped& wrapped, const Settings& settings, bool packed);
  Step compute(const lm::Batch& batch, bool timed);
  [[nodiscard]] std::vector<lm::Batch> own_pieces(const lm::Batch& batch) const;
  [[nodiscard]] torch::Tensor loss_of(const lm::Batch& rows) const;

  ampengine::AMPModel<lm::LanguageModel> model_;
  ampengine::AMPOptimizer optimizer_;
  Criterion criterion_;
  ampengine::Schedule schedule_;
  std::int64_t pieces_;
  bool is_lora_;
  std::unique_ptr<StepGraph> graph_;  ///< May be null. Its replays read and write the next two.
  lm::Batch graph_batch_;
  Step graph_step_;
};

}  // namespace gpt
