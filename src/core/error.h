// Host code reports failure by throwing this; the C ABI turns it into a status and a message.
#pragma once

#include <cstdio>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "oneflash.h"

namespace oneflash {

// In a message: a field of the call, which a binding may know by another name.
struct Argument {
  std::string_view name;
};

// In a message: something for each axis of an argument, whose order a binding may have changed.
struct PerAxis {
  std::string_view argument;
  std::vector<std::string> items;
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

inline std::string join(const std::vector<std::string>& items, const char* separator) {
  std::string text;
  for (const std::string& item : items) text += (text.empty() ? "" : separator) + item;
  return text;
}

inline std::string json_string(std::string_view text) {
  std::string json = "\"";
  for (const char letter : text) {
    if (letter == '"' || letter == '\\') json += '\\';
    json += static_cast<unsigned char>(letter) < ' ' ? ' ' : letter;
  }
  return json + '"';
}

// A sentence, both as text and as the parts of oneflash_last_error_parts.
class Message {
 public:
  template <typename... Parts>
  explicit Message(const Parts&... parts) {
    (add(parts), ...);
  }

  const std::string& text() const { return text_; }
  std::string json() const { return concat("[", join(parts_, ", "), "]"); }

 private:
  template <typename Part>
  void add(const Part& part) {
    add_part(concat(part), "");
  }
  void add(const Message& message) {
    text_ += message.text_;
    parts_.insert(parts_.end(), message.parts_.begin(), message.parts_.end());
  }
  void add(const Argument& argument) {
    add_part(argument.name, R"(, "argument": )" + json_string(argument.name));
  }
  void add(const PerAxis& axes) {
    std::vector<std::string> items = axes.items;
    for (std::string& item : items) item = json_string(item);
    add_part(concat("(", join(axes.items, ", "), ")"),
             R"(, "axes_of": )" + json_string(axes.argument) + R"(, "axes": [)" +
                 join(items, ", ") + "]");
  }
  void add_part(std::string_view text, const std::string& members) {
    text_ += text;
    parts_.push_back(R"({"text": )" + json_string(text) + members + "}");
  }

  std::string text_;
  std::vector<std::string> parts_;
};

class Error : public std::runtime_error {
 public:
  Error(oneflash_status status, const Message& message)
      : std::runtime_error(message.text()), status_(status), parts_(message.json()) {}

  oneflash_status status() const { return status_; }
  const std::string& parts() const { return parts_; }

 private:
  oneflash_status status_;
  std::string parts_;
};

template <typename... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(oneflash_status status, const Parts&... parts) {
  throw Error(status, Message(parts...));
}

}  // namespace oneflash
