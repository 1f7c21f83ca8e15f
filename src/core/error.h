// Host code reports failure by throwing this; the C ABI turns it into a status and a message.
#pragma once

#include <cstdio>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>

#include "oneflash.h"

namespace oneflash {

class Error : public std::runtime_error {
 public:
  Error(oneflash_status status, const std::string& message)
      : std::runtime_error(message), status_(status) {}

  oneflash_status status() const { return status_; }

 private:
  oneflash_status status_;
};

// Joins strings and numbers.
template <typename... Parts>
std::string concat(const Parts&... parts) {
  std::string text;
  const auto append = [&text]<typename Part>(const Part& part) {
    if constexpr (std::is_floating_point_v<Part>) {
      char digits[32];
      std::snprintf(digits, sizeof digits, "%g", static_cast<double>(part));
      text += digits;
    } else if constexpr (std::is_integral_v<Part>) {
      text += std::to_string(part);
    } else {
      text += std::string_view(part);
    }
  };
  (append(parts), ...);
  return text;
}

template <typename... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(oneflash_status status, const Parts&... parts) {
  throw Error(status, concat(parts...));
}

}  // namespace oneflash
