// NCCL's calls, over a file that the ranks share. c10d's ProcessGroupNCCL, with its watchdog, runs
// on them unchanged.
#include <ATen/ATen.h>
#include <c10/util/tempfile.h>
#include <nccl.h>
#include <torch/csrc/distributed/c10d/FileStore.hpp>

#include <cstring>
#include <map>

#include "cuda/stand_in/device.h"

namespace {

using stand_in::Clock;
using stand_in::Locked;

/// A collective that a sleeping GPU holds up for this long is taken to time out. Like one that NCCL
/// aborts, it then ends without its result.
constexpr auto kGivenUpAfter = std::chrono::seconds(3);

at::Tensor buffer(const void* address, std::size_t count, ncclDataType_t type) {
  static const std::map<ncclDataType_t, c10::ScalarType> types = {
      {ncclInt8, at::kChar},      {ncclUint8, at::kByte},       {ncclInt32, at::kInt},
      {ncclInt64, at::kLong},     {ncclFloat16, at::kHalf},     {ncclFloat32, at::kFloat},
      {ncclFloat64, at::kDouble}, {ncclBfloat16, at::kBFloat16}};
  return at::from_blob(stand_in::Device::get().memory.host_view(address),
                       {static_cast<std::int64_t>(count)}, types.at(type));
}

at::Tensor reduced(const at::Tensor& rows, ncclRedOp_t op) {
  return op == ncclSum ? rows.sum(0) : op == ncclMin ? rows.amin(0) : rows.amax(0);
}

}  // namespace

struct ncclComm {  // NOLINT(readability-identifier-naming)
  /// Gives `finish` a row with each rank's `own`.
  ncclResult_t exchange(const at::Tensor& own,
                        const std::function<void(const at::Tensor&)>& finish) {
    const auto key = [&](int of, const char* part) { return c10::str(calls, "/", of, part); };
    const auto* bytes = static_cast<const std::uint8_t*>(own.const_data_ptr());
    store.set(key(rank, "data"), {bytes, bytes + own.nbytes()});
    Clock::time_point end = Locked()->queued.not_before;
    store.add(key(rank, "wakes"), end.time_since_epoch().count());
    const at::Tensor rows = own.new_empty({size, own.numel()});
    for (int other = 0; other < size; ++other) {
      const std::vector<std::uint8_t> data = store.get(key(other, "data"));
      if (data.size() != own.nbytes()) return ncclInvalidUsage;
      std::memcpy(rows[other].data_ptr(), data.data(), data.size());
      const std::vector<std::uint8_t> wakes = store.get(key(other, "wakes"));
      end = std::max(
          end,
          Clock::time_point(Clock::duration(std::stoll(std::string(wakes.begin(), wakes.end())))));
    }
    ++calls;
    const Locked device;
    device->queued = {.count = device->queued.count + 1, .not_before = end};
    if (end < Clock::now() + kGivenUpAfter) finish(rows);
    return ncclSuccess;
  }

  c10d::FileStore store;
  int size;
  int rank;
  std::int64_t calls = 0;
};

// NOLINTBEGIN(readability-*): NCCL's names
ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  c10::make_tempfile("stand-in-nccl-").name.copy(id->internal, sizeof(id->internal) - 1);
  return ncclSuccess;
}
ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  // The layout of c10d's options depends on nccl.h, so ours must be the one that LibTorch had.
  if (config->size != sizeof(ncclConfig_t) || config->version != NCCL_VERSION_CODE)
    return ncclInvalidArgument;
  *comm = new ncclComm{.store = c10d::FileStore(id.internal, size), .size = size, .rank = rank};
  return ncclSuccess;
}
ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) { return *error = ncclSuccess; }
ncclResult_t ncclCommFinalize(ncclComm_t) {
  return cudaDeviceSynchronize() == cudaSuccess ? ncclSuccess : ncclUnhandledCudaError;
}
ncclResult_t ncclCommAbort(ncclComm_t) {
  Locked()->nccl_aborted = true;
  return ncclSuccess;
}
ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  delete comm;
  return ncclSuccess;
}
ncclResult_t ncclGroupStart() { return ncclSuccess; }
ncclResult_t ncclGroupEnd() { return ncclSuccess; }

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t) {
  return comm->exchange(buffer(from, count, type), [&](const at::Tensor& rows) {
    buffer(to, count, type).copy_(reduced(rows, op));
  });
}
ncclResult_t ncclReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t) {
  return comm->exchange(buffer(from, count, type), [&](const at::Tensor& rows) {
    if (comm->rank == root) buffer(to, count, type).copy_(reduced(rows, op));
  });
}
ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t) {
  return comm->exchange(buffer(from, count * comm->size, type), [&](const at::Tensor& rows) {
    buffer(to, count, type).copy_(reduced(rows, op).chunk(comm->size)[comm->rank]);
  });
}
ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t) {
  return comm->exchange(buffer(from, count, type), [&](const at::Tensor& rows) {
    buffer(to, count * comm->size, type).copy_(rows.flatten());
  });
}
ncclResult_t ncclBcast(void* data, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t) {
  const at::Tensor own = buffer(data, count, type);
  return comm->exchange(own, [&](const at::Tensor& rows) { own.copy_(rows[root]); });
}
// NOLINTEND(readability-*)
