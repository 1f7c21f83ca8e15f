// Working memory.
#pragma once

#include <cstddef>
#include <memory>
#include <new>
#include <type_traits>
#include <vector>

#include "cpu/kernels.h"

namespace oneflash::cpu {

// Uninitialised bytes that begin on a cache line.
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(size_t bytes) : data_(::operator new(bytes, kAlignment)), bytes_(bytes) {}

  size_t bytes() const { return bytes_; }

  template <typename T>
  T* as() const {
    return static_cast<T*>(data_.get());
  }

 private:
  static constexpr std::align_val_t kAlignment{64};

  struct Release {
    void operator()(void* data) const { ::operator delete(data, kAlignment); }
  };

  std::unique_ptr<void, Release> data_;
  size_t bytes_ = 0;
};

// An odd number of cache lines, so that a column spreads over all the sets of a cache.
constexpr int32_t pitch_for(int32_t columns) { return round_up(columns, kGranule) + kLine; }

// Lends a worker memory that its thread keeps between calls, since fresh pages cost more than a
// short call does. The amount depends on the head dims alone. A thread has one Scratch at a time.
class Scratch {
 public:
  template <typename T>
  T* array(size_t count) {
    static_assert(std::is_trivially_destructible_v<T>);
    reserve_next(count * sizeof(T));
    return buffers()[used_++].as<T>();
  }

  Matrix matrix(int32_t rows, int32_t columns) {
    const int32_t pitch = pitch_for(columns);
    return {array<float>(static_cast<size_t>(round_up(rows, kGranule)) * pitch), pitch, rows,
            columns};
  }

 private:
  static std::vector<Buffer>& buffers() {
    thread_local std::vector<Buffer> kept;
    return kept;
  }

  void reserve_next(size_t bytes) const {
    std::vector<Buffer>& kept = buffers();
    if (kept.size() == used_) kept.emplace_back();
    if (kept[used_].bytes() < bytes) kept[used_] = Buffer(bytes);
  }

  size_t used_ = 0;
};

}  // namespace oneflash::cpu
