// build.py writes build_facts.h, which defines CTPAD_OP_VERSION, and CTPAD_FACTS as the members of a JSON object.
#include <string>

#include "build_facts.h"
#include "cpu/path.h"
#include "ctpad.h"

const char* ctpad_describe(void) {
  static const std::string text =
      "{" CTPAD_FACTS ", \"cpu\": \"" + std::string(ctpad::usable_paths().front().name) + "\"}";
  return text.c_str();
}
