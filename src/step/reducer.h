#pragma once

#include <torch/nn/module.h>

#include <memory>
#include <string>

#include "ampengine/distributed/replicas.h"
#include "optim/param_table.h"
#include "step/grad_state.h"

namespace ampengine::detail {

/// What a step does with other ranks. This class is for a rank that is alone with its parameters,
/// though others may hold other parts of the model. Its subclasses average over the DATA ranks.
class Reducer {
 public:
  /// All ranks must call it. They must have the same `settings`. `model` may be null.
  static std::unique_ptr<Reducer> make(ParamStore& params, GradState& grads,
                                       const DataParallelOptions& options,
                                       const std::string& settings,
                                       std::shared_ptr<torch::nn::Module> model, const char* call);

  Reducer(ParamStore& params, GradState& grads, bool with_other_ranks)
      : params_(&params), grads_(&grads), with_other_ranks_(with_other_ranks) {}
  Reducer(const Reducer&) = delete;
  Reducer& operator=(const Reducer&) = delete;
  virtual ~Reducer() = default;

  [[nodiscard]] bool with_other_ranks() const { return with_other_ranks_; }
  /// Whether each update must be made together with ranks that have the same parameters.
  [[nodiscard]] virtual bool has_replicas() const { return false; }

  /// Runs a backward pass. `weight` is its batch's number of tokens or samples, if the user gave
  /// one.
  virtual void backward(const at::Tensor& loss, std::optional<double> /*weight*/,
                        bool retain_graph) {
    loss.backward({}, retain_graph);
  }
  /// After an update's last batch, this gives `.grad` the mean over the ranks where it can.
  virtual void after_backward() {}
  /// Call when anything else may have written to the gradients.
  virtual void after_write() {}
  /// Who needs the mean in `.grad` before the update.
  enum class Reader : std::uint8_t { kNone, kPrecisionReport, kUser };
  /// Closes the window and completes the mean. Returns false if no rank has anything to update
  /// with.
  virtual bool finish(bool with_batch, Reader /*reader*/) { return grads_->close(with_batch) > 0; }
  /// Makes the gradient norm, and the decision to skip, joint among the ranks that share the model.
  virtual void prepare_update(DecisionOptions& options);
  /// Gives the other ranks the weights that this one has updated.
  virtual void publish() {}
  /// Forgets the update that was under way.
  virtual void reset() {}

 protected:
  ParamStore* params_;
  GradState* grads_;

 private:
  bool with_other_ranks_;
};

}  // namespace ampengine::detail
