#pragma once

#include <filesystem>
#include <fstream>
#include <sstream>

#include "support/fixtures.h"
#include "support/test_data.h"

namespace ampengine::test {

/// A test with a folder of its own.
class WithFiles : public OnKernels {
 protected:
  void SetUp() override {
    OnKernels::SetUp();
    std::string name = (std::filesystem::temp_directory_path() / "ampengine-test-XXXXXX").string();
    ASSERT_NE(mkdtemp(name.data()), nullptr);
    folder_ = name;
    file_ = folder_ / "run.safetensors";
  }
  void TearDown() override {
    std::filesystem::remove_all(folder_);
    OnKernels::TearDown();
  }

  [[nodiscard]] std::string contents() const {
    std::ostringstream bytes;
    bytes << std::ifstream(file_, std::ios::binary).rdbuf();
    return bytes.str();
  }
  void write(const std::string& bytes) const { std::ofstream(file_, std::ios::binary) << bytes; }

  std::filesystem::path folder_;
  std::filesystem::path file_;
};

/// A model with a tied weight, dropout, and integer and floating buffers.
struct TiedNet : torch::nn::Module {
  explicit TiedNet(torch::Device device, std::uint64_t seed = 1, std::int64_t width = 6) {
    torch::manual_seed(seed);
    embedding = register_module("embedding", torch::nn::Embedding(5, width));
    linear = register_module("linear", torch::nn::Linear(width, width));
    norm = register_module("norm", torch::nn::BatchNorm1d(width));
    register_parameter("head", embedding->weight);
    to(device);
  }
  torch::Tensor forward(const torch::Tensor& tokens) {
    return torch::linear(torch::dropout(norm(linear(embedding(tokens))), 0.3, is_training()),
                         embedding->weight);
  }
  /// The loss on a random batch.
  static torch::Tensor loss(const auto& model) {
    const torch::Tensor tokens = torch::randint(5, {9}).to(model.parameters()[0].device());
    return torch::cross_entropy_loss(model(tokens).to(torch::kFloat32), tokens);
  }
  [[nodiscard]] std::vector<torch::Tensor> values() const {
    std::vector<torch::Tensor> all = parameters();
    for (const torch::Tensor& buffer : buffers()) all.push_back(buffer);
    return copies(all);
  }

  torch::nn::Embedding embedding = nullptr;
  torch::nn::Linear linear = nullptr;
  torch::nn::BatchNorm1d norm = nullptr;
};

/// A safetensors file with this header and data.
inline std::string file_of(const std::string& json, const std::string& data = {}) {
  const std::uint64_t length = json.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + json + data;
}

/// Like a pipe, it cannot seek.
class PipeBuffer : public std::streambuf {
 public:
  explicit PipeBuffer(std::string bytes) : bytes_(std::move(bytes)) {
    setg(bytes_.data(), bytes_.data(), bytes_.data() + bytes_.size());
  }

 private:
  std::string bytes_;
};

}  // namespace ampengine::test
