// Random sequences of calls, against a model of the step in fp64 that also says which are refused.
// AMPENGINE_TEST_SEQUENCES sets their number.
#include <c10/util/env.h>

#include <random>
#include <sstream>
#include <valarray>

#include "support/fixtures.h"

namespace ampengine::test {
namespace {

using torch::Tensor;
using Pair = std::valarray<double>;

constexpr double kRate = 0.125;
constexpr double kMomentum = 0.5;

/// SGD with momentum on two weights, with no loss scale. Each call returns false, and changes
/// nothing, if it must be refused.
class ModelOfStep {
 public:
  ModelOfStep(int window, bool weighted) : window_(window), weighted_(weighted) {}

  Pair& weights() { return weights_; }

  bool zero_grad() {
    if (batches_ == 0 || unscaled_) drop();
    return true;
  }
  [[nodiscard]] bool takes_backward() const { return !unscaled_ && !(left_over_ && is_mean()); }
  bool backward(const Pair& gradient, double weight) {
    if (!takes_backward()) return false;
    sum_ = sum_.value_or(Pair{0, 0}) + gradient * weight;
    tokens_ += weight;
    in_batch_ = true;
    left_over_ = false;
    return true;
  }
  void drop() {
    sum_.reset();
    left_over_ = false;
    end_window();
  }
  bool unscale() {
    const bool before_flush = !in_batch_ && batches_ > 0 && tokens_ > 0;
    if (!takes_backward() || (!before_flush && batches_ + 1 < window_)) return false;
    divide(batches_ + (before_flush ? 0 : 1));
    unscaled_ = true;
    return true;
  }
  bool step() {
    if (!unscaled_ && left_over_ && is_mean()) return false;
    if (batches_ + 1 >= window_) return update(batches_ + 1);
    if (unscaled_) return false;
    ++batches_;
    in_batch_ = false;
    return true;
  }
  bool flush() { return (batches_ == 0 && tokens_ == 0) || update(batches_ + (in_batch_ ? 1 : 0)); }
  [[nodiscard]] bool takes_save() const { return batches_ == 0 || (!in_batch_ && !unscaled_); }
  bool load(const ModelOfStep& saved) {
    if (unscaled_) return false;
    if (batches_ > 0 || tokens_ > 0) drop();
    if (saved.batches_ > 0) *this = saved;
    weights_ = saved.weights_;
    momentum_ = saved.momentum_;
    return true;
  }

 private:
  [[nodiscard]] bool is_mean() const { return window_ > 1 || weighted_; }
  void divide(int batches) {
    if (sum_ && !unscaled_) *sum_ /= weighted_ ? tokens_ : batches;
  }
  bool update(int batches) {
    divide(batches);
    if (sum_ && std::isfinite(sum_->sum())) {
      momentum_ = momentum_ * kMomentum + *sum_;
      weights_ -= momentum_ * kRate;
    }
    left_over_ = sum_.has_value();
    end_window();
    return true;
  }
  void end_window() {
    batches_ = 0;
    tokens_ = 0;
    in_batch_ = unscaled_ = false;
  }

  int window_;
  bool weighted_;
  Pair weights_ = {1, -1};
  Pair momentum_ = {0, 0};
  std::optional<Pair> sum_;
  int batches_ = 0;
  double tokens_ = 0;
  bool in_batch_ = false;
  bool unscaled_ = false;
  bool left_over_ = false;
};

struct SequenceMode {
  explicit SequenceMode(int number)
      : fused(number % 2 == 0),
        window(number / 2 % 2 == 0 ? 1 : 3),
        weighted(number / 4 % 2 == 1),
        masters(number / 8 % 5 >= 3),
        dtype(std::array{torch::kFloat32, torch::kBFloat16, torch::kFloat16, torch::kBFloat16,
                         torch::kFloat16}[number / 8 % 5]) {}

  bool fused;
  int window;
  bool weighted;
  bool masters;
  torch::Dtype dtype;
};

/// One sequence, made on the library and on the model side by side.
class Sequence {
 public:
  Sequence(int number, torch::Device device)
      : mode_(number),
        random_(number),
        model_(mode_.window, mode_.weighted),
        optimizer_(wrap(device)) {}

  /// Makes one random call. Returns whether the library took it.
  bool call() {
    const Pair gradient = {(1 + pick(6)) / 4.0, pick(40) == 0 ? kInf : (1 + pick(6)) / 4.0};
    const double weight = mode_.weighted ? 3 + 4 * pick(2) : 1;
    switch (pick(16)) {
      case 0:
        return both("unscale_", model_.unscale(), [&] { optimizer_.unscale_(); });
      case 1:
        return both("flush", model_.flush(), [&] { optimizer_.flush(); });
      case 2:
        return failing_backward(weight, /*half_way=*/pick(2) == 0);
      case 3:
        return save();
      case 4:
        return !saved_ || both("load", model_.load(*saved_), [&] {
          load_checkpoint(std::istringstream(file_), net_, optimizer_);
        });
      case 5:
        return change_weight(pick(9) / 4.0);
      case 6:
      case 7:
      case 8:
        return both("zero_grad", model_.zero_grad(), [&] { optimizer_.zero_grad(); });
      case 9:
      case 10:
      case 11:
        return both("step", model_.step(), [&] { optimizer_.step(); });
      default:
        return both("backward", model_.backward(gradient, weight),
                    [&] { backward(term(0, gradient[0]) + term(1, gradient[1]), weight); });
    }
  }

  [[nodiscard]] testing::AssertionResult agrees() {
    const double rounding = mode_.masters ? epsilon(mode_.dtype) / 2 : 0;
    for (int i = 0; i < 2; ++i) {
      if (auto same = close(net_[i][0], torch::tensor(model_.weights()[i], torch::kFloat64),
                            rounding + 1e-5, 1e-5);
          !same)
        return same << " after" << history_;
    }
    return testing::AssertionSuccess();
  }

 private:
  AMPOptimizer wrap(torch::Device device) {
    for (const double value : model_.weights())
      net_->append(torch::full({1}, value, device).requires_grad_());
    const std::shared_ptr<torch::optim::Optimizer> sgd =
        mode_.fused ? get_optimizer("sgd", net_->parameters(), kRate, {.momentum = kMomentum})
                    : std::make_shared<torch::optim::SGD>(
                          net_->parameters(), torch::optim::SGDOptions(kRate).momentum(kMomentum));
    const GradScalerOptions scaler{.init_scale = 16, .growth_interval = 2, .max_scale = 256};
    if (!mode_.masters)
      return AMPOptimizer(sgd, mode_.dtype, {.accumulation_steps = mode_.window, .scaler = scaler});
    return std::get<1>(convert_to_naive_amp(
        net_, sgd, {.dtype = mode_.dtype, .accumulation_steps = mode_.window, .scaler = scaler}));
  }

  int pick(int choices) { return static_cast<int>(random_() % choices); }
  Tensor term(int index, double slope) { return net_[index].sum(torch::kFloat32) * slope; }
  void backward(const Tensor& loss, double weight) {
    mode_.weighted ? optimizer_.backward(loss, weight) : optimizer_.backward(loss);
  }

  bool both(const char* name, bool taken, const std::function<void()>& action) {
    history_ += std::string(" ") + name;
    try {
      action();
      EXPECT_TRUE(taken) << "not refused:" << history_;
    } catch (const std::logic_error& error) {
      EXPECT_FALSE(taken) << error.what() << ":" << history_;
    }
    return taken;
  }

  bool failing_backward(double weight, bool half_way) {
    const bool taken = model_.takes_backward();
    if (taken && half_way) model_.drop();
    const Tensor late = term(0, 1);
    const Tensor loss = late + term(1, 1);
    (half_way ? late : loss).register_hook([](const Tensor&) { throw std::bad_alloc(); });
    return both(half_way ? "fail-half-way" : "fail-at-once", taken, [&] {
      try {
        backward(loss, weight);
        ADD_FAILURE() << "the hook did not throw";
      } catch (const std::bad_alloc&) {
        return;
      }
    });
  }

  bool save() {
    return both("save", model_.takes_save(), [&] {
      std::ostringstream file;
      save_checkpoint(file, 0, net_, optimizer_);
      file_ = file.str();
      saved_ = model_;
    });
  }

  /// Writing the value that a 16-bit weight already has leaves its master as it is.
  bool change_weight(double value) {
    if (net_[0].item<double>() != value) model_.weights()[0] = value;
    return both("write", true, [&] { net_[0].data().fill_(value); });
  }

  SequenceMode mode_;
  std::mt19937 random_;
  ModelOfStep model_;
  torch::nn::ParameterList net_;
  AMPOptimizer optimizer_;
  std::optional<ModelOfStep> saved_;
  std::string file_;
  std::string history_;
};

class Sequences : public OnKernels {};
AMPENGINE_TEST_ON_DEVICES(Sequences);

TEST_P(Sequences, GiveTheModelsWeightsOrTheErrorsThatItPredicts) {
  constexpr int kCalls = 40;
  const int count = std::stoi(c10::utils::get_env("AMPENGINE_TEST_SEQUENCES").value_or("200"));
  int taken = 0;
  for (int number = 0; number < count && !HasFailure(); ++number) {
    SCOPED_TRACE(c10::str("sequence ", number));
    Sequence sequence(number, device());
    for (int i = 0; i < kCalls && !HasFailure(); ++i) {
      taken += sequence.call() ? 1 : 0;
      EXPECT_TRUE(sequence.agrees());
    }
  }
  EXPECT_GT(taken, count * kCalls / 2);
  EXPECT_LT(taken, count * kCalls);
}

}  // namespace
}  // namespace ampengine::test
