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

/// SGD with momentum on two weights, with no loss scale and no running mean: it keeps sums. Each
/// call returns false, and changes nothing, if it must be refused.
class ModelOfStep {
 public:
  ModelOfStep(int window, bool weighted) : window_(window), weighted_(weighted) {}

  Pair& weights() { return weights_; }
  /// What `.grad` must hold, where there is one.
  [[nodiscard]] Pair gradients() const { return gradients_.sum / std::max(gradients_.count, 1.0); }
  [[nodiscard]] bool has_gradient(int i) const { return gradients_.has[i]; }
  [[nodiscard]] bool is_in_batch() const { return in_batch_; }
  [[nodiscard]] bool is_between_updates() const {
    return batches_ == 0 && !in_batch_ && !unscaled_;
  }

  bool zero_grad(bool set_to_none) {
    if (batches_ > 0 && !unscaled_) {
      gradients_ = before_other_.value_or(gradients_);
      before_other_.reset();
      return true;
    }
    const std::array<bool, 2> had = gradients_.has;
    drop();
    if (!set_to_none) gradients_.has = had;
    return true;
  }
  [[nodiscard]] bool takes_backward() const { return !unscaled_ && !is_left_over(); }
  bool backward(const Pair& gradient, double weight, std::array<bool, 2> reached) {
    if (!takes_backward()) return false;
    before_other_.reset();
    tokens_ += weight;
    add(gradient, weight, reached);
    in_batch_ = true;
    return true;
  }
  /// Another wrapper's pass, which reaches the first weight.
  void other_pass(double slope) {
    if (batches_ > 0 && !before_other_) before_other_ = gradients_;
    add({slope, 0}, 1, {true, false});
  }
  [[nodiscard]] bool takes_other_pass() const {
    return !weighted_ && takes_backward() && !is_uncleared_;
  }
  /// Whether the last update's gradients are there, if only as zeros.
  [[nodiscard]] bool is_uncleared() const { return is_uncleared_; }
  void multiply(double factor) { gradients_.sum *= factor; }
  void drop() {
    gradients_ = {};
    left_over_ = is_uncleared_ = false;
    end_window();
  }
  bool unscale() {
    const bool before_flush = !in_batch_ && batches_ > 0 && tokens_ > 0;
    const bool is_last = batches_ + 1 >= window_;
    if (!takes_backward() || (!before_flush && !is_last) ||
        (before_flush && is_last && before_other_))
      return false;
    close(/*with_batch=*/!before_flush);
    unscaled_ = true;
    return true;
  }
  bool step() {
    if (!unscaled_ && is_left_over()) return false;
    if (batches_ + 1 >= window_) return update(/*with_batch=*/true);
    if (unscaled_) return false;
    close(/*with_batch=*/true);
    ++batches_;
    in_batch_ = false;
    return true;
  }
  bool flush() { return is_between_updates() || update(in_batch_); }
  [[nodiscard]] bool takes_save() const { return batches_ == 0 || (!in_batch_ && !unscaled_); }
  bool load(const ModelOfStep& saved) {
    if (unscaled_) return false;
    if (!is_between_updates()) drop();
    if (saved.batches_ > 0) {
      *this = saved;
      zero_grad(/*set_to_none=*/true);  // a window is saved without another wrapper's pass
    }
    weights_ = saved.weights_;
    momentum_ = saved.momentum_;
    return true;
  }

 private:
  struct Gradients {
    Pair sum = {0, 0};
    double count = 0;
    std::array<bool, 2> has = {};
  };

  [[nodiscard]] bool is_left_over() const { return left_over_ && (window_ > 1 || weighted_); }
  void add(const Pair& gradient, double weight, std::array<bool, 2> reached) {
    for (int i = 0; i < 2; ++i) {
      if (reached[i]) gradients_.sum[i] += gradient[i] * weight;
      gradients_.has[i] = gradients_.has[i] || reached[i];
    }
    gradients_.count = weighted_ ? tokens_ : batches_ + 1;
    left_over_ = is_uncleared_ = false;
  }
  void close(bool with_batch) {
    if (!with_batch) gradients_ = before_other_.value_or(gradients_);
    before_other_.reset();
    if (!weighted_) gradients_.count = batches_ + (with_batch ? 1 : 0);
  }
  bool update(bool with_batch) {
    if (!unscaled_) close(with_batch);
    gradients_ = {.sum = gradients(), .count = 1, .has = gradients_.has};
    for (int i = 0; i < 2 && std::isfinite(gradients_.sum.sum()); ++i) {
      if (!gradients_.has[i]) continue;
      momentum_[i] = momentum_[i] * kMomentum + gradients_.sum[i];
      weights_[i] -= momentum_[i] * kRate;
    }
    is_uncleared_ = (window_ > 1 || weighted_) && (gradients_.has[0] || gradients_.has[1]);
    left_over_ = gradients_.sum[0] != 0 || gradients_.sum[1] != 0;
    end_window();
    return true;
  }
  void end_window() {
    batches_ = 0;
    tokens_ = 0;
    in_batch_ = unscaled_ = false;
    before_other_.reset();
  }

  int window_;
  bool weighted_;
  Pair weights_ = {1, -1};
  Pair momentum_ = {0, 0};
  Gradients gradients_;
  std::optional<Gradients> before_other_;
  int batches_ = 0;
  double tokens_ = 0;
  bool in_batch_ = false;
  bool unscaled_ = false;
  bool left_over_ = false;
  bool is_uncleared_ = false;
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
        device_(device),
        random_(number),
        model_(mode_.window, mode_.weighted),
        optimizer_(wrap(make_inner())),
        other_(get_optimizer("sgd", {other_weight_}, 1), torch::kFloat16,
               {.scaler = {.init_scale = 32}}) {}

  /// Makes one random call. Returns whether the library took it.
  bool call() {
    const Pair gradient = {(1 + pick(6)) / 4.0, pick(40) == 0 ? kInf : (1 + pick(6)) / 4.0};
    const double weight = mode_.weighted ? 3 + 4 * pick(2) : 1;
    const bool coin = pick(2) == 0;
    std::optional<StepMayWait> to_read_them;
    if (model_.is_uncleared()) to_read_them.emplace();
    switch (pick(24)) {
      case 0:
        return both("unscale_", model_.unscale(), [&] { optimizer_.unscale_(); });
      case 1:
        return both("flush", model_.flush(), [&] { optimizer_.flush(); });
      case 2:
        return failing_backward(weight, /*half_way=*/coin);
      case 3:
        return save();
      case 4:
        return !saved_ || both("load", model_.load(*saved_), [&] { load(/*through_inner=*/coin); });
      case 5:
        return change_weight(pick(9) / 4.0 + (coin ? 0x1p-12 : 0), /*by_load=*/coin);
      case 6:
        return resume(/*loads_first=*/coin);
      case 7:
        return halve_gradients();
      case 8:
        return other_pass(gradient[0]);
      case 9:
        return change_type();
      case 10:
        return !model_.is_between_updates() ||
               both("freeze or unfreeze", true, [&] { net_[1].requires_grad_(coin); });
      case 11:
      case 12:
      case 13:
      case 14:
        return both(coin ? "zero_grad" : "zero_grad(false)", model_.zero_grad(coin),
                    [&] { optimizer_.zero_grad(coin); });
      case 15:
      case 16:
      case 17:
      case 18:
        return both("step", model_.step(), [&] { optimizer_.step(); });
      default:
        return both("backward", model_.backward(gradient, weight, {true, net_[1].requires_grad()}),
                    [&] { backward(term(0, gradient[0]) + term(1, gradient[1]), weight); });
    }
  }

  [[nodiscard]] testing::AssertionResult agrees() {
    for (int i = 0; i < 2; ++i) {
      const auto is = [&](const Tensor& actual, double expected) {
        const double rounding = actual.element_size() == 2 ? epsilon(actual.scalar_type()) / 2 : 0;
        if (!std::isfinite(expected))
          return testing::AssertionResult(!std::isfinite(actual.item<double>()));
        return close(actual[0], torch::tensor(expected, torch::kFloat64), rounding + 1e-5, 1e-5);
      };
      if (auto same = is(net_[i], model_.weights()[i]); !same) return same << " after" << history_;
      const Tensor& grad = net_[i].grad();
      if (grad.defined() != model_.has_gradient(i))
        return testing::AssertionFailure() << "gradient " << i << " after" << history_;
      if (auto same =
              grad.defined() ? is(grad, model_.gradients()[i]) : testing::AssertionSuccess();
          !same)
        return same << " in gradient " << i << " after" << history_;
    }
    return testing::AssertionSuccess();
  }

 private:
  /// With a new model.
  std::shared_ptr<torch::optim::Optimizer> make_inner() {
    net_ = torch::nn::ParameterList();
    for (const double value : {1.0, -1.0})
      net_->append(torch::full({1}, value, device_).requires_grad_());
    return mode_.fused
               ? get_optimizer("sgd", net_->parameters(), kRate, {.momentum = kMomentum})
               : std::make_shared<torch::optim::SGD>(
                     net_->parameters(), torch::optim::SGDOptions(kRate).momentum(kMomentum));
  }
  AMPOptimizer wrap(const std::shared_ptr<torch::optim::Optimizer>& sgd) {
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
    if (!net_[1].requires_grad()) return true;  // the pass would have no first half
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

  void load(bool through_inner) {
    load_checkpoint(std::istringstream(file_), net_,
                    through_inner ? detail::AnyOptimizer(optimizer_.inner()) : optimizer_);
  }

  /// Goes on with a new model, optimizer and wrapper.
  bool resume(bool loads_first) {
    if (!save()) return false;
    const ModelOfStep saved = std::exchange(model_, ModelOfStep(mode_.window, mode_.weighted));
    return both("resume", model_.load(saved), [&] {
      const std::shared_ptr<torch::optim::Optimizer> inner = make_inner();
      if (loads_first) load_checkpoint(std::istringstream(file_), net_, inner);
      optimizer_ = wrap(inner);
      if (!loads_first) load(/*through_inner=*/false);
    });
  }

  /// Writing the value that a 16-bit weight already has leaves its master as it is. A load does
  /// not.
  bool change_weight(double value, bool by_load) {
    if (by_load || net_[0].item<double>() != value) model_.weights()[0] = value;
    if (!by_load) return both("write", true, [&] { net_[0].data().fill_(value); });
    std::stringstream file;
    save_weights(file, {{"0", torch::full({1}, value)}});
    return both("load_weights", true, [&] { load_weights(file, net_, {.strict = false}); });
  }

  /// To the other 16-bit type and back, which must lose no digit of a master.
  bool change_type() {
    if (!mode_.masters || !model_.is_between_updates() || !net_[1].requires_grad()) return true;
    return both("change type", true, [&] {
      for (const torch::Dtype dtype : {torch::kFloat16, torch::kBFloat16, mode_.dtype})
        NaiveAMPModel(net_, {.dtype = dtype});
    });
  }

  /// As a clip does, through `data()`.
  bool halve_gradients() {
    if (!model_.is_in_batch()) return true;
    model_.multiply(0.5);
    return both("halve", true, [&] {
      for (const Tensor& each : net_->parameters()) {
        if (each.grad().defined()) each.grad().data().mul_(0.5);
      }
    });
  }

  bool other_pass(double slope) {
    if (!model_.takes_other_pass()) return true;
    model_.other_pass(slope);
    return both("other pass", true, [&] {
      other_.zero_grad();
      other_.backward(term(0, slope) + other_weight_.sum());
      other_.step();
    });
  }

  SequenceMode mode_;
  torch::Device device_;
  std::mt19937 random_;
  ModelOfStep model_;
  torch::nn::ParameterList net_;
  AMPOptimizer optimizer_;
  Tensor other_weight_ = torch::zeros({1}, device_).requires_grad_();
  AMPOptimizer other_;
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
