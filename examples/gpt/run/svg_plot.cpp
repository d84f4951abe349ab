#include "run/svg_plot.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "base/text.h"
#include "run/lm_name.h"

namespace gpt {
namespace {

constexpr double kLeft = 56;
constexpr double kRight = 380;
constexpr double kTop = 10;
constexpr double kBottom = 180;
constexpr std::array kColours = {"#0072b2", "#d55e00", "#009e73"};

/// A range that ends on round numbers, and its place on the page.
struct Axis {
  Axis(double least, double most, double least_step, double start, double end)
      : from(start), to(end) {
    const double span = most > least ? most - least : std::max(std::abs(most), 1.0);
    const double power = std::pow(10, std::floor(std::log10(span / 5)));
    for (const double factor : {10, 5, 2, 1})
      step = span / (factor * power) <= 5 ? factor * power : step;
    step = std::max(step, least_step);
    low = std::floor(least / step) * step;
    ticks = std::max(1, static_cast<int>(std::ceil((most - low) / step)));
  }
  [[nodiscard]] double value(int tick) const { return low + tick * step; }
  [[nodiscard]] double place(double value) const {
    return from + (to - from) * (value - low) / (ticks * step);
  }

  double from, to;
  double low = 0, step = 1;
  int ticks = 1;
};

}  // namespace

std::string escaped(std::string_view text) {
  std::string safe;
  for (const char c : lm::printable(text)) {
    safe += std::string_view("<>&\"'").find(c) != std::string_view::npos
                ? fmt::format("&#{};", int{c})
                : std::string(1, c);
  }
  return safe;
}

std::string plot(const std::string& title, const std::vector<Series>& all, bool powers_of_two) {
  const auto height = [&](double value) { return powers_of_two ? std::log2(value) : value; };
  double last_step = 1;
  double least = powers_of_two ? HUGE_VAL : 0;
  double most = -HUGE_VAL;
  for (const Series& series : all) {
    for (const auto& [step, value] : series.points) {
      last_step = std::max(last_step, step);
      least = std::min(least, height(value));
      most = std::max(most, height(value));
    }
  }
  if (most < least) least = most = 0;
  const Axis x(0, last_step, 1, kLeft, kRight);
  const Axis y(least, most, powers_of_two ? 1 : 0, kBottom, kTop);

  std::string svg;
  for (int tick = 0; tick <= y.ticks; ++tick) {
    svg += fmt::format(
        R"(<path d="M{} {:.1f}H{}" class="grid"/><text x="{}" y="{:.1f}" text-anchor="end">{:g}</text>)",
        kLeft, y.place(y.value(tick)), kRight, kLeft - 6, y.place(y.value(tick)) + 4,
        powers_of_two ? std::exp2(y.value(tick)) : y.value(tick));
  }
  for (int tick = 0; tick <= x.ticks; ++tick) {
    svg += fmt::format(R"(<text x="{:.1f}" y="{}" text-anchor="middle">{:g}</text>)",
                       x.place(x.value(tick)), kBottom + 16, x.value(tick));
  }
  std::string legend;
  for (std::size_t i = 0; i < all.size(); ++i) {
    const bool dots = all[i].dots || all[i].points.size() == 1;
    std::string path;
    for (const auto& [step, value] : all[i].points) {
      path += fmt::format("{}{:.1f} {:.1f}{}", dots || path.empty() ? 'M' : 'L', x.place(step),
                          y.place(height(value)), dots ? "h0" : "");
    }
    svg += fmt::format(
        R"(<path d="{}" fill="none" stroke="{}" stroke-width="{}" stroke-linecap="round" stroke-linejoin="round"/>)",
        path, kColours.at(i), dots ? 6 : 1.5);
    if (all.size() > 1)
      legend += fmt::format(R"( <small style="color:{}">{}</small>)", kColours.at(i),
                            escaped(all[i].name));
  }
  return fmt::format(
      R"(<figure><figcaption>{0}{1}</figcaption><svg viewBox="0 0 400 214" role="img" aria-label="{0}">{2}<text x="218" y="211" text-anchor="middle">step</text></svg></figure>)",
      escaped(title), legend, svg);
}

}  // namespace gpt
