// Features as text, for the host.
#pragma once

#include "core/error.h"
#include "core/features.h"

namespace oneflash {

inline std::string list_names(Features features, const char* quote = "") {
  std::string text;
  for (int index = 0; index < std::ssize(kFeatureNames); ++index) {
    if (!features.has(static_cast<Feature>(index))) continue;
    text += concat(text.empty() ? "" : ", ", quote, kFeatureNames[index], quote);
  }
  return text;
}

}  // namespace oneflash
