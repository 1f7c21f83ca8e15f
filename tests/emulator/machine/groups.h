// The asynchronous operations that a thread has started, in the groups that it has committed.
#pragma once

#include <cstddef>
#include <vector>

namespace oneflash::emulator {

template <typename Operation>
class Groups {
 public:
  void clear() {
    operations_.clear();
    sizes_.clear();
    open_ = 0;
  }

  bool empty() const { return operations_.empty(); }

  void add(const Operation& operation) {
    operations_.push_back(operation);
    ++open_;
  }

  void commit() {
    sizes_.push_back(open_);
    open_ = 0;
  }

  // Calls `complete()` on the operations of all but the newest `pending` groups.
  void wait(size_t pending) {
    size_t count = 0;
    for (; sizes_.size() > pending; sizes_.erase(sizes_.begin())) count += sizes_.front();
    for (size_t index = 0; index < count; ++index) operations_[index].complete();
    operations_.erase(operations_.begin(), operations_.begin() + count);
  }

 private:
  std::vector<Operation> operations_;
  std::vector<size_t> sizes_;
  size_t open_ = 0;
};

}  // namespace oneflash::emulator
