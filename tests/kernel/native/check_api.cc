// This compiles only if each of our declarations agrees with onnxruntime's real header.
#include <onnxruntime_c_api.h>

#include <type_traits>

#include "ort/api.h"

using namespace ctpad::ort;

// A pointer to a noexcept function converts to ours, and no other difference does.
#define SAME_FUNCTION(index, name, Result, ...)                     \
  static_assert(offsetof(OrtApi, name) == index * sizeof(void*));   \
  static_assert(std::is_convertible_v<decltype(OrtApi::name), Result (*)(__VA_ARGS__)>);
CTPAD_ORT_FUNCTIONS(SAME_FUNCTION)

#define SAME_CALLBACK(name, Result, ...)                                  \
  static_assert(offsetof(OrtCustomOp, name) == offsetof(CustomOp, name)); \
  static_assert(std::is_same_v<decltype(OrtCustomOp::name), Result (*)(__VA_ARGS__)>);
CTPAD_ORT_CALLBACKS(SAME_CALLBACK)

#define SAME_CONSTANT(name, Type, value, real_name) static_assert(name == real_name && sizeof(Type) == sizeof(int));
CTPAD_ORT_CONSTANTS(SAME_CONSTANT)

static_assert(offsetof(OrtCustomOp, version) == 0 && sizeof(OrtCustomOp::version) == sizeof(CustomOp::version));
static_assert(offsetof(OrtApiBase, GetApi) == 0);
static_assert(std::is_convertible_v<decltype(OrtApiBase::GetApi), decltype(ApiBase::GetApi)>);
