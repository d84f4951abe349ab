#include "run/html_report.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <cmath>
#include <sstream>

#include "base/json_file.h"
#include "run/lm_name.h"
#include "run/svg_plot.h"

namespace gpt {
namespace {

constexpr const char* kPageStart = R"(<!doctype html><html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>GPT training report</title><style>
body { font: 15px/1.4 system-ui, sans-serif; max-width: 75em; margin: 1.5em auto; padding: 0 1em; color: #222; background: #fff }
pre { white-space: pre-wrap; overflow-wrap: anywhere }
section { display: grid; gap: 1em; grid-template-columns: repeat(auto-fit, minmax(20em, 1fr)) }
figure { margin: 0 } figcaption { font-weight: 600 } small { margin-left: .5em }
text { font-size: 11px; fill: #555 } .grid { stroke: #ddd }
div { overflow-x: auto } table { border-collapse: collapse; width: 100% }
td, th { padding: .15em .6em; text-align: right; border-bottom: 1px solid #ddd } tr > :first-child { text-align: left }
</style><h1>GPT training report</h1>
)";

std::string plots(const std::filesystem::path& file) {
  std::vector<lm::Json> lines;
  std::istringstream stream(lm::read_bytes(file));
  for (std::string line; std::getline(stream, line);) lines.push_back(lm::Json::parse(line));
  const auto series = [&](const char* name, const char* key, double factor = 1, bool dots = false) {
    Series result{.name = name, .points = {}, .dots = dots};
    for (const lm::Json& line : lines) {
      if (line.value(key, lm::Json()).is_number())
        result.points.emplace_back(line["step"].get<double>(), line[key].get<double>() * factor);
    }
    return result;
  };
  Series skips{.name = "skips since the last point", .points = {}, .dots = true};
  std::int64_t skipped = 0;
  for (const lm::Json& line : lines) {
    const std::int64_t now = line.value("skipped", skipped);
    if (std::exchange(skipped, now) != now)
      skips.points.emplace_back(line["step"].get<double>(), line["scale"].get<double>());
  }
  return plot("Loss", {series("training", "loss"), series("validation", "val_loss", 1, true)}) +
         plot("Loss scale", {series("scale", "scale"), skips}, /*powers_of_two=*/true) +
         plot("Gradient norm", {series("", "grad_norm")}) +
         plot("Tokens a second", {series("", "tokens_per_s")}) +
         plot("Time in ms", {series("forward", "forward_ms"), series("backward", "backward_ms"),
                             series("update", "update_ms")}) +
         plot("Memory in MB, after the forward", {series("", "memory_bytes", 1e-6)});
}

/// Scaled exponents from -40 to 23, with fp16's range shaded.
std::string histogram(const ampengine::GradientPrecision& gradient, double scale) {
  constexpr int kLowest = -40;
  constexpr int kBars = 64;
  std::vector<std::int64_t> bars(kBars);
  for (const auto& [exponent, count] : gradient.exponents) {
    bars[static_cast<std::size_t>(
        std::clamp(exponent + std::ilogb(scale) - kLowest, 0, kBars - 1))] += count;
  }
  const auto tallest = static_cast<double>(std::max<std::int64_t>(1, std::ranges::max(bars)));
  std::string path;
  for (std::size_t i = 0; i < bars.size(); ++i) {
    if (bars[i] > 0)
      path +=
          fmt::format("M{} 20v-{:.1f}", 4 * i + 2, 1 + 19 * static_cast<double>(bars[i]) / tallest);
  }
  return fmt::format(
      R"(<svg width="256" height="20"><path d="M{} 0h160v20h-160z" fill="#e4eef5"/><path d="{}" stroke="#0072b2" stroke-width="3"/></svg>)",
      4 * (-24 - kLowest), path);
}

std::string precision_part(const ampengine::PrecisionReport& report) {
  std::string html = fmt::format("<h2>Precision</h2><p>Loss scale {:g}; {} steps skipped.</p>\n",
                                 report.scale, report.skipped_steps);
  for (const std::string& sentence : report.advice)
    html += "<p><strong>" + escaped(sentence) + "</strong></p>\n";
  html +=
      "<div><table><tr><th>Parameter<th>Gradient norm<th>Scaled exponents; fp16's range is "
      "shaded<th>Zero<th>Underflow<th>Subnormal<th>Overflow<th>Skips\n";
  for (const ampengine::GradientPrecision& each : report.parameters) {
    html += fmt::format(
        "<tr><td>{}<td>{:.3g}<td>{}<td>{:.1f}%<td>{:.1f}%<td>{:.1f}%<td>{:.1f}%<td>{}\n",
        escaped(each.name), each.norm, histogram(each, report.scale), 100 * each.zero_share,
        100 * each.underflow_share, 100 * each.subnormal_share, 100 * each.overflow_share,
        each.skips);
  }
  return html + "</table></div>\n";
}

}  // namespace

void write_html_report(const std::filesystem::path& folder, const std::string& summary,
                       const ampengine::PrecisionReport& precision) {
  lm::write_bytes(folder / "report.html", kPageStart +
                                              ("<pre>" + escaped(summary) + "</pre>\n<section>" +
                                               plots(folder / "metrics.jsonl") + "</section>\n") +
                                              precision_part(precision));
}

}  // namespace gpt
