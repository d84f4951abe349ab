#include "optim/group_options.h"

#include <torch/optim/adamw.h>
#include <torch/optim/sgd.h>

#include "base/require.h"

namespace ampengine::detail {
namespace {

using torch::optim::AdamWOptions;
using torch::optim::OptimizerOptions;
using torch::optim::SGDOptions;

/// The fields that LibTorch's options share with ours.
void shared_fields(AdamWOptions& options, const auto& visit) {
  visit("lr", options.lr());
  visit("beta1", std::get<0>(options.betas()));
  visit("beta2", std::get<1>(options.betas()));
  visit("eps", options.eps());
  visit("weight_decay", options.weight_decay());
}
void shared_fields(SGDOptions& options, const auto& visit) {
  visit("lr", options.lr());
  visit("momentum", options.momentum());
  visit("weight_decay", options.weight_decay());
  visit("nesterov", options.nesterov());
}

/// The name of an option that is set, and that no fused optimizer has. Null if there is none.
const char* unsupported(const AdamWOptions& options) {
  return options.amsgrad() ? "amsgrad" : nullptr;
}
const char* unsupported(const SGDOptions& options) {
  return options.dampening() != 0 ? "dampening" : nullptr;
}

class HoldsFusedOptions {
 public:
  virtual const FusedOptions& values(const char* call) = 0;
  virtual void assign(const FusedOptions& values) = 0;

 protected:
  ~HoldsFusedOptions() = default;
};

/// For the shared fields, `Stock`'s members are the ones that count.
template <class Stock>
class StockOptionsOfFused final : public Stock, public HoldsFusedOptions {
 public:
  explicit StockOptionsOfFused(const FusedOptions& values) : Stock(0), values_(values) {
    assign(values);
  }

  const FusedOptions& values(const char* call) override {
    if (const char* option = unsupported(*this)) {
      require(false, call, ": a group sets ", option,
              ", which the fused optimizers lack; use LibTorch's optimizer, or leave it unset");
    }
    shared_fields(*this, [&](const char* name, auto value) {
      values_.set(name, static_cast<double>(value));
    });
    return values_;
  }

  void assign(const FusedOptions& values) override {
    values_ = values;
    shared_fields(*this, [&]<class T>(const char* name, T& field) {
      field = static_cast<T>(values_.get(name, static_cast<double>(field)));
    });
  }

 private:
  [[nodiscard]] std::unique_ptr<OptimizerOptions> clone() const override {
    return std::make_unique<StockOptionsOfFused>(*this);
  }

  FusedOptions values_;
};

[[noreturn]] void refuse_foreign_options(const char* call) {
  throw std::invalid_argument(
      c10::str(call, ": a group of a fused optimizer has another optimizer's options; add ",
               "groups with ampengine::add_param_group"));
}

}  // namespace

std::unique_ptr<OptimizerOptions> as_group_options(const FusedOptions& options) {
  if (options.is_sgd()) return std::make_unique<StockOptionsOfFused<SGDOptions>>(options);
  return std::make_unique<StockOptionsOfFused<AdamWOptions>>(options);
}

const FusedOptions& fused_options(const OptimizerOptions& options, const char* call) {
  auto* holder = dynamic_cast<HoldsFusedOptions*>(const_cast<OptimizerOptions*>(&options));
  if (holder == nullptr) refuse_foreign_options(call);
  return holder->values(call);
}

const FusedOptions& fused_options(const torch::optim::OptimizerParamGroup& group,
                                  const char* call) {
  if (!group.has_options()) refuse_foreign_options(call);
  return fused_options(group.options(), call);
}

void assign_options(OptimizerOptions& options, const FusedOptions& values) {
  dynamic_cast<HoldsFusedOptions&>(options).assign(values);
}

}  // namespace ampengine::detail
