// Reading a node's inputs and attributes, with exceptions in place of statuses.
#pragma once

#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "common/problem.h"
#include "ort/api.h"

namespace ctpad::ort {

inline Api api;
using Integers = std::vector<int64_t>;

inline void require(bool condition, const std::string& message) {
  if (!condition) throw std::invalid_argument(message);
}

inline void check(OrtStatus* status) {
  if (!status) return;
  const std::string message = api.GetErrorMessage(status);
  api.ReleaseStatus(status);
  throw std::runtime_error(message);
}

inline bool succeeded(OrtStatus* status) {
  if (status) api.ReleaseStatus(status);
  return !status;
}

// No exception may cross into onnxruntime's C interface.
template <typename Work>
OrtStatus* guarded(Work work) {
  try {
    work();
    return nullptr;
  } catch (const std::exception& error) {
    return api.CreateStatus(kInvalidArgument, (std::string("PaddedConvTranspose: ") + error.what()).c_str());
  }
}

struct Tensor {
  const void* data = nullptr;
  Integers shape;
  bool present = false;

  Tensor(const OrtKernelContext* context, size_t index, ONNXTensorElementDataType expected) {
    size_t count = 0;
    const OrtValue* value = nullptr;
    check(api.KernelContext_GetInputCount(context, &count));
    if (index < count) check(api.KernelContext_GetInput(context, index, &value));
    if (!value) return;
    OrtTensorTypeAndShapeInfo* info = nullptr;
    check(api.GetTensorTypeAndShape(value, &info));
    const auto release = [](OrtTensorTypeAndShapeInfo* owned) { api.ReleaseTensorTypeAndShapeInfo(owned); };
    const std::unique_ptr<OrtTensorTypeAndShapeInfo, decltype(release)> owner(info, release);
    ONNXTensorElementDataType type;
    check(api.GetTensorElementType(info, &type));
    require(type == expected, "the input, the weights and the bias must have one type");
    check(api.GetDimensionsCount(info, &count));
    shape.resize(count);
    check(api.GetDimensions(info, shape.data(), count));
    void* address = nullptr;
    check(api.GetTensorMutableData(const_cast<OrtValue*>(value), &address));
    data = address;
    present = true;
  }
};

// Reading an attribute as the wrong type looks just like its absence, which would silently give the default.
inline bool has_other_type(const OrtKernelInfo* info, const char* name) {
  float scalar;
  size_t size = 0;
  return succeeded(api.KernelInfoGetAttribute_float(info, name, &scalar)) ||
         (succeeded(api.KernelInfoGetAttributeArray_float(info, name, nullptr, &size)) && size) ||
         succeeded(api.KernelInfoGetAttribute_string(info, name, nullptr, &size));
}

inline bool is_no_integer(const OrtKernelInfo* info, const char* name) {
  size_t size = 0;
  return has_other_type(info, name) ||
         (succeeded(api.KernelInfoGetAttributeArray_int64(info, name, nullptr, &size)) && size);
}

// An attribute with one value for each axis, or two for pads.
class AxisList {
 public:
  AxisList(const OrtKernelInfo* info, const char* name, int64_t least) : name_(name), least_(least) {
    size_t size = 0;
    int64_t scalar;
    require(!has_other_type(info, name) && !succeeded(api.KernelInfoGetAttribute_int64(info, name, &scalar)),
            name_ + " must be a list of integers");
    if (!succeeded(api.KernelInfoGetAttributeArray_int64(info, name, nullptr, &size)) || !size) return;
    values_.resize(size);
    check(api.KernelInfoGetAttributeArray_int64(info, name, values_.data(), &size));
    for (int64_t value : values_) {
      require(value >= least && value <= kMaxExtent, name_ + " must be between " + std::to_string(least) + " and 2^29");
    }
  }

  bool given() const { return !values_.empty(); }

  // The least legal value is also the default.
  int64_t at(size_t index, size_t count) const {
    if (given() && values_.size() != count) require(false, name_ + " needs " + std::to_string(count) + " values");
    return given() ? values_[index] : least_;
  }

 private:
  std::string name_;
  int64_t least_;
  Integers values_;
};

}  // namespace ctpad::ort
