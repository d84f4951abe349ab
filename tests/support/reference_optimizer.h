#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

namespace ampengine::test {

/// Adam and LAMB from their published formulas, in fp64, sharing no code with the library.
struct ReferenceOptimizer {
  struct Options {
    double lr = 0, beta1 = 0, beta2 = 0, eps = 0, decay = 0;
    bool bias_correction = true, adamw_mode = true, grad_averaging = true, use_nvlamb = false;
  };
  struct Parameter {
    Options options;
    std::vector<double> w, g, m, v;  ///< `g` is empty in a step without a gradient.
    /// `m` and the last step's move as they would be if no terms cancelled. Rounding errors are
    /// proportional to these.
    std::vector<double> m_size, move_size;
    int t = 0;
  };

  static double norm(const std::vector<double>& values) {
    double sum = 0;
    for (const double value : values) sum += value * value;
    return std::sqrt(sum);
  }

  [[nodiscard]] double grad_norm() const {
    double total = 0;
    for (const Parameter& p : parameters) total = std::hypot(total, norm(p.g));
    return total;
  }

  void step(double max_norm = HUGE_VAL) {
    double factor = std::min(1.0, max_norm / (grad_norm() + 1e-6));
    const double clipped = grad_norm() * factor;
    if (lamb && clipped > max_grad_norm) factor /= clipped / max_grad_norm;
    for (Parameter& p : parameters) {
      p.move_size.assign(p.w.size(), 0);
      if (!p.g.empty()) update(p, factor);
    }
  }

  bool lamb = false;
  double max_grad_norm = HUGE_VAL;
  std::vector<Parameter> parameters;

 private:
  void update(Parameter& p, double factor) const {
    const Options& o = p.options;
    p.m.resize(p.w.size());
    p.m_size.resize(p.w.size());
    p.v.resize(p.w.size());
    ++p.t;
    const double c1 = o.bias_correction ? 1 - std::pow(o.beta1, p.t) : 1;
    const double c2 = o.bias_correction ? 1 - std::pow(o.beta2, p.t) : 1;
    std::vector<double> u(p.w.size());
    for (std::size_t i = 0; i < u.size(); ++i) {
      const double g = p.g[i] * factor + (o.adamw_mode ? 0 : o.decay * p.w[i]);
      p.m[i] = o.beta1 * p.m[i] + (o.grad_averaging ? 1 - o.beta1 : 1) * g;
      p.v[i] = o.beta2 * p.v[i] + (1 - o.beta2) * g * g;
      u[i] = p.m[i] / c1 / (std::sqrt(p.v[i] / c2) + o.eps) + (o.adamw_mode ? o.decay * p.w[i] : 0);

      const double g_size = std::abs(p.g[i] * factor) + std::abs(g - p.g[i] * factor);
      p.m_size[i] = o.beta1 * p.m_size[i] + (o.grad_averaging ? 1 - o.beta1 : 1) * g_size;
      p.move_size[i] =
          p.m_size[i] / c1 / (std::sqrt(p.v[i] / c2) + o.eps) + o.decay * std::abs(p.w[i]);
    }
    const bool adapts = lamb && (o.decay != 0 || o.use_nvlamb) && norm(p.w) != 0 && norm(u) != 0;
    const double ratio = adapts ? norm(p.w) / norm(u) : 1;
    for (std::size_t i = 0; i < u.size(); ++i) {
      p.w[i] -= o.lr * ratio * u[i];
      p.move_size[i] *= o.lr * ratio;
    }
  }
};

}  // namespace ampengine::test
