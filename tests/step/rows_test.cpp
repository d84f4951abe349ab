#include "io/support.h"

namespace ampengine::test {
namespace {

struct Table : torch::nn::Module {
  explicit Table(const torch::Tensor& values) : rows(register_parameter("rows", values.clone())) {}
  void forward() const {}
  torch::Tensor rows;
};

/// Each element's gradient depends on that element alone.
struct TableRun {
  TableRun(const torch::Tensor& start, const std::string& name, bool narrow)
      : table(std::make_shared<Table>(start)), optimizer(wrap(name, narrow)) {
    optimizer.track_average(0.75);
  }

  [[nodiscard]] AMPOptimizer wrap(const std::string& name, bool narrow) const {
    const std::vector all = {table->rows};
    const std::shared_ptr<torch::optim::Optimizer> inner =
        name == "stock"     ? std::make_shared<torch::optim::SGD>(
                                  all, torch::optim::SGDOptions(0.125).momentum(0.5))
        : name == "compact" ? get_optimizer("adamw", all, 0.01, {.compact_state = true})
        : name == "joined"  ? join_optimizers(get_optimizer("sgd", all, 0.01, {.momentum = 0.9}))
                            : get_optimizer(name, all, 0.01);
    if (!narrow) return AMPOptimizer(inner, torch::kFloat32);
    return std::get<1>(convert_to_naive_amp(table, inner, {.dtype = torch::kBFloat16}));
  }

  void train(int steps) {
    for (int step = 0; step < steps; ++step) {
      optimizer.zero_grad();
      loss = table->rows.square().sum();
      optimizer.backward(loss);
      optimizer.step();
    }
  }

  std::shared_ptr<Table> table;
  AMPOptimizer optimizer;
  torch::Tensor loss;  ///< As a user's variable would, it keeps the last graph alive.
};

class ChangedRows : public OnKernels {
  const StepMayWait stock_optimizers_wait_;
};
AMPENGINE_TEST_ON_ALL_KERNELS(ChangedRows);

TEST_P(ChangedRows, KeptOnesFollowARunThatNeverChangedSizeBitForBit) {
  const torch::Tensor start = torch::randn({3001, 3}).to(device());
  const torch::Tensor mask = torch::rand({3001}).lt(0.7).to(device());
  const torch::Tensor fresh = torch::randn({11, 3}).to(device());
  const auto kept = mask.sum().item<std::int64_t>();
  for (const char* name : {"adamw", "lion", "joined", "stock"}) {
    for (const bool narrow : {false, true}) {
      SCOPED_TRACE(c10::str(name, narrow));
      TableRun fixed(start, name, narrow);
      TableRun changed(start, name, narrow);
      changed.train(3);
      changed.optimizer.keep_rows(changed.table->rows, mask);
      changed.optimizer.append_rows(changed.table->rows, fresh);
      for (const auto& [key, values] : changed.optimizer.state_dict().tensors) {
        EXPECT_TRUE(identical(values.slice(0, kept),
                              key.starts_with("state") ? torch::zeros_like(fresh) : fresh))
            << key;
      }
      changed.train(4);
      fixed.train(7);
      EXPECT_TRUE(
          identical(changed.table->rows.slice(0, 0, kept), fixed.table->rows.index({mask})));
      const StateDict got = changed.optimizer.state_dict();
      for (const auto& [key, values] : fixed.optimizer.state_dict().tensors)
        EXPECT_TRUE(identical(got.tensors.at(key).slice(0, 0, kept), values.index({mask}))) << key;
    }
  }
}

TEST_P(ChangedRows, CompactStateFollowsToItsRounding) {
  const torch::Tensor start = (torch::rand({100, 5}) + 1).to(device());
  const torch::Tensor order = torch::tensor({99, 3, 3, 50, 0, 7, 8}).to(device());
  TableRun fixed(start, "compact", /*narrow=*/true);
  TableRun changed(start, "compact", /*narrow=*/true);
  changed.train(5);
  const torch::Tensor remainder = changed.optimizer.state_dict().tensors.at("remainder.0");
  changed.optimizer.keep_rows(changed.table->rows, order);
  changed.optimizer.append_rows(changed.table->rows, start.slice(0, 0, 2));
  EXPECT_TRUE(identical(changed.optimizer.state_dict().tensors.at("remainder.0").slice(0, 0, 7),
                        remainder.index({order})));
  changed.train(5);
  fixed.train(10);
  const auto average = [](const TableRun& run) {
    return run.optimizer.state_dict().tensors.at("average.0");
  };
  EXPECT_TRUE(close(average(changed).slice(0, 0, 7), average(fixed).index({order}), 0, 1e-3));
}

TEST_P(ChangedRows, ARunResumesAtTheSavedSizeOrStaysAsItWas) {
  const torch::Tensor start = torch::randn({40, 2}).to(device());
  for (const char* name : {"adamw", "compact", "stock"}) {
    TableRun whole(start, name, /*narrow=*/true);
    TableRun resumed(start, name, /*narrow=*/true);
    for (TableRun* run : {&whole, &resumed}) run->train(2);
    whole.optimizer.keep_rows(whole.table->rows, torch::zeros({40}, torch::kBool));
    whole.train(1);
    whole.optimizer.append_rows(whole.table->rows, torch::randn({67, 2}));
    whole.train(2);
    std::stringstream file;
    save_checkpoint(file, 0, whole.table, whole.optimizer);
    const auto load = [&](const std::string& bytes, bool resize) {
      load_checkpoint(std::stringstream(bytes), resumed.table, resumed.optimizer,
                      {.resize = resize});
    };
    const StateDict before = resumed.optimizer.state_dict();
    std::string damaged = file.str();
    damaged.back() ^= 1;
    EXPECT_TRUE(throws<std::runtime_error>([&] { load(file.str(), false); }, "misshapen"));
    EXPECT_TRUE(throws<DamagedFile>([&] { load(damaged, true); }, "checksum"));
    EXPECT_TRUE(identical(resumed.optimizer.state_dict(), before));
    load(file.str(), true);
    for (TableRun* run : {&whole, &resumed}) run->train(2);
    EXPECT_TRUE(identical(resumed.optimizer.state_dict(), whole.optimizer.state_dict())) << name;
    EXPECT_TRUE(identical(resumed.table->rows, whole.table->rows));
  }
}

TEST_P(ChangedRows, BadArgumentsAndAnOpenWindowAreRefused) {
  const torch::Tensor weight = parameter({1, 2, 3});
  AMPOptimizer optimizer(get_optimizer("adam", {weight}, 0), torch::kFloat32,
                         {.accumulation_steps = 2});
  const auto keep = [&](const torch::Tensor& rows) {
    return [&, rows] { optimizer.keep_rows(weight, rows); };
  };
  EXPECT_TRUE(throws(keep(torch::tensor({0, 3})), "an index is 3"));
  EXPECT_TRUE(throws(keep(torch::ones({2}, torch::kBool)), "a Bool mask [3]"));
  EXPECT_TRUE(throws(keep(torch::ones({3})), "rows is Float"));
  EXPECT_TRUE(throws([&] { optimizer.append_rows(weight, torch::ones({1, 1})); }, "values is"));
  EXPECT_TRUE(throws([&] { optimizer.append_rows(weight.clone(), weight); }, "not one of"));
  optimizer.backward(weight.sum());
  EXPECT_TRUE(throws<std::logic_error>(keep(torch::tensor({0})), "waiting for their update"));
  optimizer.step();
  EXPECT_TRUE(throws<std::logic_error>(keep(torch::tensor({0})), "waiting for their update"));
  optimizer.flush();
  keep(torch::tensor({2, 0}))();
  EXPECT_TRUE(close(weight, {3, 1}));
}

}  // namespace
}  // namespace ampengine::test
