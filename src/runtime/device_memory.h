// Small pieces of memory on a device, moved to and from the host without waiting for a GPU.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <vector>

namespace ampengine::detail {

at::Tensor allocate_bytes(std::size_t size, c10::Device device);

/// Copies to the start of a byte tensor, in the order of its device's current stream.
void write_bytes(const at::Tensor& to, std::span<const std::byte> from);

/// A byte tensor's contents as they are at this point of its device's current stream. Made while
/// a CUDA graph is captured, it gives the contents at the time of reading: the last replay's.
class Readback {
 public:
  explicit Readback(const at::Tensor& bytes);
  ~Readback();
  Readback(const Readback&) = delete;
  Readback& operator=(const Readback&) = delete;

  /// Whether `get` would return without waiting.
  [[nodiscard]] bool ready() const;

  template <class T>
  [[nodiscard]] T get() const {
    T value;
    copy_to(&value, sizeof(T));
    return value;
  }

 private:
  void copy_to(void* to, std::size_t size) const;

  std::vector<std::byte> copy_;  ///< Used for the CPU.
  at::Tensor tensor_;            ///< Pinned memory or, under capture, the source.
  std::optional<c10::Event> copied_;
};

/// A plain struct that kernels read and write. It starts on the CPU.
template <class T>
class DeviceValue {
 public:
  explicit DeviceValue(const T& value = {}) : bytes_(allocate_bytes(sizeof(T), c10::kCPU)) {
    write(value);
  }

  /// Moves the value to `device`, if it is elsewhere, and returns its address there.
  T* on(c10::Device device) {
    if (device != bytes_.device()) {
      const T value = read();
      bytes_ = allocate_bytes(sizeof(T), device);
      write(value);
    }
    return static_cast<T*>(bytes_.mutable_data_ptr());
  }

  [[nodiscard]] T read() const { return Readback(bytes_).get<T>(); }
  void write(const T& value) { write_bytes(bytes_, std::as_bytes(std::span(&value, 1))); }

  [[nodiscard]] const at::Tensor& bytes() const { return bytes_; }
  [[nodiscard]] c10::Device device() const { return bytes_.device(); }

 private:
  at::Tensor bytes_;
};

/// An array that is reused from step to step.
class DeviceBuffer {
 public:
  explicit DeviceBuffer(c10::Device device) : device_(device) {}

  /// Room for `count` values. The contents last until a call asks for more.
  template <class T>
  T* reserve(std::size_t count) {
    return static_cast<T*>(reserve_bytes(count * sizeof(T)));
  }

  /// The values on the device. Nothing is sent when they equal the last call's.
  template <class T>
  const T* upload(const std::vector<T>& values) {
    return static_cast<const T*>(upload_bytes(std::as_bytes(std::span(values))));
  }

  [[nodiscard]] const at::Tensor& bytes() const { return bytes_; }

 private:
  void* reserve_bytes(std::size_t size);
  const void* upload_bytes(std::span<const std::byte> values);
  /// Call before each use, with whether the buffer is about to be resized or rewritten.
  void begin_use(bool changes);

  c10::Device device_;
  at::Tensor bytes_;
  std::vector<std::byte> uploaded_;
  bool in_graph_ = false;
  std::optional<c10::Stream> last_stream_;
  std::vector<at::Tensor> kept_for_graphs_;
};

}  // namespace ampengine::detail
