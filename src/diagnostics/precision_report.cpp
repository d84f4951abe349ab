// The text of a precision report, and its advice.
#include "ampengine/diagnostics/precision_report.h"

#include <algorithm>
#include <functional>
#include <iomanip>

#include "base/require.h"
#include "diagnostics/precision_advice.h"

namespace ampengine {

namespace detail {
namespace {

/// A fault in one layer spreads to all that backward reaches after it, so the last in the model's
/// order is where it starts.
struct Suspects {
  Suspects(const PrecisionReport& report,
           const std::function<bool(const GradientPrecision&)>& is_one) {
    for (const GradientPrecision& each : report.parameters) {
      if (!is_one(each)) continue;
      last = &each;
      ++count;
    }
  }
  [[nodiscard]] std::string others() const {
    return count > 1 ? joined(" (as for ", count - 1, " more, which backward reaches later)") : "";
  }
  [[nodiscard]] std::string keep_in_fp32() const {
    return joined(
        "Keep \"", last->name.substr(0, last->name.rfind('.')),
        "\" in fp32, with keep_fp32 and an Autocast scope that is off, or train in bf16.");
  }

  const GradientPrecision* last = nullptr;
  std::size_t count = 0;
};

std::string overflow_advice(const PrecisionReport& report, bool in_fp16) {
  std::int64_t most = 0;
  for (const GradientPrecision& each : report.parameters) most = std::max(most, each.skips);
  if (report.skipped_steps == 0) return {};
  if (most == 0)
    return joined("All ", report.skipped_steps,
                  " skips came before the last load, or from another rank's gradients.");
  const Suspects suspects(report,
                          [&](const GradientPrecision& each) { return each.skips == most; });
  const std::string finding =
      joined("The gradient of \"", suspects.last->name, "\" overflowed in ", most, " of ",
             report.skipped_steps, " skipped steps", suspects.others(), ". ");
  if (!in_fp16)
    return finding +
           "Outside fp16, range is seldom the cause: look for NaN in the data, or lower the "
           "learning rate.";
  if (report.scale >= 1024 && suspects.last->overflow_share == 0)
    return finding + "The scale is still high, so this is only its normal search for the limit.";
  if (suspects.count > 1 && suspects.count == report.parameters.size())
    return finding + "As all overflow together, look at the forward and the loss first. " +
           suspects.keep_in_fp32();
  return finding + suspects.keep_in_fp32();
}

std::string underflow_advice(const PrecisionReport& report, bool in_fp16) {
  // Zeros alone are no sign, unless they are all there is: an embedding's unused rows are zero.
  const Suspects suspects(report, [&](const GradientPrecision& each) {
    const double small = in_fp16 ? each.subnormal_share : each.underflow_share;
    return small > (1 - each.zero_share) / 2 || (in_fp16 && each.zero_share == 1);
  });
  if (suspects.last == nullptr) return {};
  const std::string subject = joined("The gradient of \"", suspects.last->name, "\" ");
  if (!in_fp16)
    return subject + "would underflow in fp16 at this scale" + suspects.others() +
           ". This run is not in fp16, and loses nothing.";
  if (suspects.last->zero_share == 1)
    return subject + "is all zeros" + suspects.others() +
           ": it underflows, unless the layer has no effect. " + suspects.keep_in_fp32();
  return subject + "underflows: most of it is below fp16's normal range" + suspects.others() +
         ". " + suspects.keep_in_fp32();
}

}  // namespace

std::vector<std::string> advice_for(const PrecisionReport& report, bool in_fp16) {
  if (report.parameters.empty()) return {"No gradient has been sampled yet."};
  std::vector<std::string> advice = {overflow_advice(report, in_fp16),
                                     underflow_advice(report, in_fp16)};
  std::erase(advice, "");
  if (advice.empty())
    advice.emplace_back(
        "No gradient has overflowed, and none underflows. There is nothing to change.");
  return advice;
}

}  // namespace detail

std::string PrecisionReport::text() const {
  using detail::joined;
  std::size_t width = 10;
  for (const GradientPrecision& each : parameters) width = std::max(width, each.name.size() + 1);
  const auto row = [&](const std::string& name, const auto&... cells) {
    return joined(std::left, std::setw(static_cast<int>(width)), name) +
           (joined(std::setprecision(3), std::setw(11), cells) + ...) + "\n";
  };
  const auto percent = [](double share) {
    return joined(std::fixed, std::setprecision(1), 100 * share, "%");
  };
  std::string result =
      joined(std::setprecision(10), "loss scale ", scale, ", ", skipped_steps, " skipped steps\n") +
      row("parameter", "norm", "exponents", "zero", "underflow", "subnormal", "overflow", "skips");
  for (const GradientPrecision& each : parameters) {
    const std::string range = each.exponents.empty() ? "none"
                                                     : joined(each.exponents.begin()->first, "..",
                                                              each.exponents.rbegin()->first);
    result +=
        row(each.name, each.norm, range, percent(each.zero_share), percent(each.underflow_share),
            percent(each.subnormal_share), percent(each.overflow_share), each.skips);
  }
  for (const std::string& sentence : advice) result += sentence + "\n";
  return result;
}

}  // namespace ampengine
