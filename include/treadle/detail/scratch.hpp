#pragma once

#include <cstddef>

namespace treadle::detail {

/// An array of uninitialised C records, on the stack up to kInline of them. A standard container for each type of
/// record would add a fifth to the time that a small program takes to compile.
template <class T, size_t kInline = 8>
class Scratch {
 public:
  explicit Scratch(size_t count) : data_(count > kInline ? new T[count] : inline_) {}
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() {
    if (data_ != inline_) delete[] data_;
  }

  T* data() const { return data_; }
  T& operator[](size_t index) const { return data_[index]; }

 private:
  T inline_[kInline];
  T* data_;
};

}  // namespace treadle::detail
