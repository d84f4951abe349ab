#pragma once

#include <ATen/autocast_mode.h>
#include <torch/types.h>

namespace bench {

/// LibTorch's own autocast, with none of ampengine's matmuls.
class StockAutocast {
 public:
  StockAutocast(torch::Device device, torch::Dtype dtype) : device_(device.type()) {
    at::autocast::set_autocast_dtype(device_, dtype);
    at::autocast::set_autocast_enabled(device_, true);
  }
  ~StockAutocast() {
    at::autocast::set_autocast_enabled(device_, false);
    at::autocast::clear_cache();
  }
  StockAutocast(const StockAutocast&) = delete;
  StockAutocast& operator=(const StockAutocast&) = delete;

 private:
  c10::DeviceType device_;
};

}  // namespace bench
