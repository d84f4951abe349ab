#pragma once

#include <ampengine/ampengine.h>

#include "model/model.h"
#include "run/report.h"
#include "run/settings.h"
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

  /// One update on a batch from `Batches`. Unless `timed`, it does not wait for a GPU.
  Step step(const torch::Tensor& batch, bool timed);
  /// The mean loss of the first `count` batches.
  double evaluate(const Batches& batches, std::int64_t count);

  void save(const std::filesystem::path& file, std::int64_t steps_done) const;
  /// Returns the steps done.
  std::int64_t load(const std::filesystem::path& file);

  [[nodiscard]] const ampengine::AMPOptimizer& optimizer() const { return optimizer_; }

 private:
  using Criterion = decltype(ampengine::AMPCriterion(ampengine::linear_cross_entropy));
  using Wrapped = std::tuple<ampengine::AMPModel<GptImpl>, ampengine::AMPOptimizer, Criterion>;

  Trainer(const Wrapped& wrapped, const Settings& settings);
  [[nodiscard]] std::vector<torch::Tensor> own_pieces(const torch::Tensor& batch) const;
  [[nodiscard]] torch::Tensor loss_of(const torch::Tensor& rows) const;

  ampengine::AMPModel<GptImpl> model_;
  ampengine::AMPOptimizer optimizer_;
  Criterion criterion_;
  ampengine::Schedule schedule_;
  std::int64_t pieces_;
};

}  // namespace gpt
