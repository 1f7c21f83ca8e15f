#pragma once

#include <cstdint>
#include <functional>

namespace oneflash::emulator {

// Queues a copy of `bytes` that reports to an mbarrier. It is made only once a thread has to wait
// for that barrier, so a kernel that reads the data without waiting does not find it.
void complete_later(uint64_t& barrier, uint32_t bytes, std::function<void()> copy);

}  // namespace oneflash::emulator
