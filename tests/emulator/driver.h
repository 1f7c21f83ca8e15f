#pragma once

#include <mutex>
#include <string_view>

namespace oneflash::emulator {

// There is one machine. Whoever declares memory or launches holds this.
std::recursive_mutex& machine_lock();

// Tells the driver the dependencies of its next launches, from the JSON of a plan.
void expect_launches(std::string_view plan);

}  // namespace oneflash::emulator
