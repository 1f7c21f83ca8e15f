#pragma once

#include <mutex>

namespace oneflash::emulator {

// There is one machine. Whoever declares memory or launches holds this.
std::recursive_mutex& machine_lock();

}  // namespace oneflash::emulator
