#pragma once

#include "distributed/support.h"

namespace ampengine::test {

/// data_parallel_test.cpp instantiates it.
class DataRanks : public OnRanks {
 protected:
  /// Two weights at 0, in a bucket each.
  AMPOptimizer two_weights(AMPOptions options = {}, torch::Dtype dtype = torch::kFloat32,
                           torch::Dtype weights = torch::kFloat32) {
    net_ = std::make_shared<Parameters>(std::vector{tensor({0}, weights), tensor({0}, weights)});
    options.data_parallel.bucket_bytes = 1;
    return AMPOptimizer(descent(net_->p), dtype, options, net_);
  }
  [[nodiscard]] torch::Tensor loss(std::size_t which, double slope) const {
    return net_->p[which].sum(torch::kFloat32) * slope;
  }
  [[nodiscard]] torch::Tensor weights() const { return torch::cat(net_->p); }

  std::shared_ptr<Parameters> net_;
};

}  // namespace ampengine::test
