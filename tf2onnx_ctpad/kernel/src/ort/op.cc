// ctpad::PaddedConvTranspose as an onnxruntime custom op: attributes and shapes in, a status out.
#include <onnxruntime_c_api.h>

#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

#include "cpu/kernel.h"

namespace ctpad {
namespace {

// The first version with KernelContext_ParallelFor. Asking for no more keeps newer headers from raising the minimum.
constexpr uint32_t kApiVersion = 17;
static_assert(ORT_API_VERSION >= kApiVersion, "the headers of onnxruntime 1.17 or later are needed");

const OrtApi* api;
using Integers = std::vector<int64_t>;

void require(bool condition, const std::string& message) {
  if (!condition) throw std::invalid_argument(message);
}

void check(OrtStatus* status) {
  if (!status) return;
  const std::string message = api->GetErrorMessage(status);
  api->ReleaseStatus(status);
  throw std::runtime_error(message);
}

bool succeeded(OrtStatus* status) {
  if (status) api->ReleaseStatus(status);
  return !status;
}

// No exception may cross into onnxruntime's C interface.
template <typename Work>
OrtStatus* guarded(Work work) {
  try {
    work();
    return nullptr;
  } catch (const std::exception& error) {
    return api->CreateStatus(ORT_INVALID_ARGUMENT, (std::string("PaddedConvTranspose: ") + error.what()).c_str());
  }
}

struct Tensor {
  const void* data = nullptr;
  Integers shape;
  bool present = false;

  Tensor(const OrtKernelContext* context, size_t index, ONNXTensorElementDataType expected) {
    size_t count = 0;
    const OrtValue* value = nullptr;
    check(api->KernelContext_GetInputCount(context, &count));
    if (index < count) check(api->KernelContext_GetInput(context, index, &value));
    if (!value) return;
    OrtTensorTypeAndShapeInfo* info = nullptr;
    check(api->GetTensorTypeAndShape(value, &info));
    const std::unique_ptr<OrtTensorTypeAndShapeInfo, decltype(api->ReleaseTensorTypeAndShapeInfo)> owner(
        info, api->ReleaseTensorTypeAndShapeInfo);
    ONNXTensorElementDataType type;
    check(api->GetTensorElementType(info, &type));
    require(type == expected, "the input, the weights and the bias must have one type");
    check(api->GetDimensionsCount(info, &count));
    shape.resize(count);
    check(api->GetDimensions(info, shape.data(), count));
    void* address = nullptr;
    check(api->GetTensorMutableData(const_cast<OrtValue*>(value), &address));
    data = address;
    present = true;
  }
};

// Reading an attribute as the wrong type looks just like its absence, which would silently give the default.
bool has_other_type(const OrtKernelInfo* info, const char* name) {
  float scalar;
  size_t size = 0;
  return succeeded(api->KernelInfoGetAttribute_float(info, name, &scalar)) ||
         (succeeded(api->KernelInfoGetAttributeArray_float(info, name, nullptr, &size)) && size) ||
         succeeded(api->KernelInfoGetAttribute_string(info, name, nullptr, &size));
}

// An attribute with one value for each axis, or two for pads.
class AxisList {
 public:
  AxisList(const OrtKernelInfo* info, const char* name, int64_t least) : name_(name), least_(least) {
    size_t size = 0;
    int64_t scalar;
    require(!has_other_type(info, name) && !succeeded(api->KernelInfoGetAttribute_int64(info, name, &scalar)),
            name_ + " must be a list of integers");
    if (!succeeded(api->KernelInfoGetAttributeArray_int64(info, name, nullptr, &size)) || !size) return;
    values_.resize(size);
    check(api->KernelInfoGetAttributeArray_int64(info, name, values_.data(), &size));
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

struct Op : OrtCustomOp {
  ONNXTensorElementDataType type;
  bool on_cuda;
};

class Kernel {
 public:
  Kernel(const Op& op, const OrtKernelInfo* info)
      : op_(op), strides_(info, "strides", 1), dilations_(info, "dilations", 1), pads_(info, "pads", 0),
        output_padding_(info, "output_padding", 0), kernel_shape_(info, "kernel_shape", 1) {
    if (!succeeded(api->KernelInfoGetAttribute_int64(info, "group", &groups_))) groups_ = 1;
    size_t size = 0;
    const bool is_list = succeeded(api->KernelInfoGetAttributeArray_int64(info, "group", nullptr, &size)) && size;
    require(!is_list && !has_other_type(info, "group") && groups_ >= 1 && groups_ <= kMaxExtent,
            "group must be an integer between 1 and 2^29");
    char auto_pad[16] = "NOTSET";
    size = sizeof auto_pad;
    succeeded(api->KernelInfoGetAttribute_string(info, "auto_pad", auto_pad, &size));
    require(std::string(auto_pad) == "NOTSET" && !AxisList(info, "output_shape", 0).given(),
            "auto_pad and output_shape are not taken: give pads");
    int is_constant = 0;
    const OrtValue* ignored = nullptr;
    weights_are_constant_ =
        succeeded(api->KernelInfoGetConstantInput_tensor(info, 1, &is_constant, &ignored)) && is_constant;
  }

  void compute(OrtKernelContext* context) {
    const Tensor x(context, 0, op_.type), w(context, 1, op_.type), bias(context, 2, op_.type);
    const CtpadProblem raw = describe(x, w, bias);
    Problem problem;
    if (const char* error = validate(&raw, problem)) throw std::invalid_argument(error);

    Integers shape{raw.batch, raw.out_channels};
    shape.insert(shape.end(), raw.out_size + 5 - x.shape.size(), raw.out_size + 3);
    OrtValue* output = nullptr;
    void* y = nullptr;
    check(api->KernelContext_GetOutput(context, 0, shape.data(), shape.size(), &output));
    check(api->GetTensorMutableData(output, &y));
    if (problem.batch == 0) return;
#ifdef CTPAD_WITH_CUDA
    if (op_.on_cuda) {
      void* stream = nullptr;
      check(api->KernelContext_GetGPUComputeStream(context, &stream));
      const char* error = ctpad_cuda_run(&raw, x.data, w.data, bias.data, y, stream);
      if (error) throw std::runtime_error(error);
      return;
    }
#endif
    const auto on_pool = [context](size_t count, const std::function<void(size_t)>& task) {
      const auto call = [](void* work, size_t i) { (*static_cast<const std::function<void(size_t)>*>(work))(i); };
      check(api->KernelContext_ParallelFor(context, call, count, 0, const_cast<std::function<void(size_t)>*>(&task)));
    };
    if (weights_are_constant_) {
      std::call_once(packed_once_, [&] { packed_ = pack_weights(problem, w.data); });
      run_on_cpu(problem, x.data, packed_, bias.data, y, on_pool);
    } else {
      run_on_cpu(problem, x.data, pack_weights(problem, w.data), bias.data, y, on_pool);
    }
  }

 private:
  CtpadProblem describe(const Tensor& x, const Tensor& w, const Tensor& bias) const {
    require(x.shape.size() >= 3 && x.shape.size() <= 5, "the input must have rank 3, 4 or 5");
    require(w.shape.size() == x.shape.size(), "the weights must have the input's rank");
    require(w.shape[0] == x.shape[1], "the weights' first size must be the input's channels");
    for (const Tensor* tensor : {&x, &w}) {  // an empty tensor can claim any size, which would overflow below
      for (int64_t size : tensor->shape) require(size <= kMaxElements, "a size of 2^31 or more is too large");
    }
    CtpadProblem p{op_.type == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16, x.shape[0], x.shape[1], w.shape[1] * groups_,
                   groups_, {1, 1, 1}, {1, 1, 1}, {1, 1, 1}, {1, 1, 1}, {0, 0, 0}, {1, 1, 1}};
    require(!bias.present || bias.shape == Integers{p.out_channels}, "the bias needs one value for each channel");
    const size_t rank = x.shape.size() - 2;
    for (size_t i = 0, axis = 3 - rank; i < rank; ++i, ++axis) {
      p.in_size[axis] = x.shape[i + 2];
      p.kernel[axis] = w.shape[i + 2];
      require(!kernel_shape_.given() || kernel_shape_.at(i, rank) == p.kernel[axis],
              "kernel_shape must match the weights");
      p.stride[axis] = strides_.at(i, rank);
      p.dilation[axis] = dilations_.at(i, rank);
      p.pad_begin[axis] = pads_.at(i, 2 * rank);
      const int64_t full = (p.in_size[axis] - 1) * p.stride[axis] + (p.kernel[axis] - 1) * p.dilation[axis] + 1;
      p.out_size[axis] = full + output_padding_.at(i, rank) - p.pad_begin[axis] - pads_.at(rank + i, 2 * rank);
    }
    return p;
  }

  const Op& op_;
  AxisList strides_, dilations_, pads_, output_padding_, kernel_shape_;
  int64_t groups_ = 1;
  bool weights_are_constant_ = false;
  std::once_flag packed_once_;
  std::vector<float> packed_;
};

Op make_op(ONNXTensorElementDataType type, bool on_cuda) {
  Op op{};
  op.type = type;
  op.on_cuda = on_cuda;
  op.version = kApiVersion;
  // The CUDA provider drops nodes called ConvTranspose with asymmetric pads in any domain, hence another name.
  op.GetName = [](const OrtCustomOp*) { return "PaddedConvTranspose"; };
  op.GetExecutionProviderType = [](const OrtCustomOp* self) {
    return static_cast<const Op*>(self)->on_cuda ? "CUDAExecutionProvider" : "CPUExecutionProvider";
  };
  op.GetInputTypeCount = [](const OrtCustomOp*) -> size_t { return 3; };
  op.GetOutputTypeCount = [](const OrtCustomOp*) -> size_t { return 1; };
  op.GetInputType = op.GetOutputType = [](const OrtCustomOp* self, size_t) {
    return static_cast<const Op*>(self)->type;
  };
  op.GetInputCharacteristic = [](const OrtCustomOp*, size_t index) {
    return index == 2 ? INPUT_OUTPUT_OPTIONAL : INPUT_OUTPUT_REQUIRED;
  };
  op.GetOutputCharacteristic = [](const OrtCustomOp*, size_t) { return INPUT_OUTPUT_REQUIRED; };
  op.GetInputMemoryType = [](const OrtCustomOp*, size_t) { return OrtMemTypeDefault; };
  op.GetVariadicInputMinArity = op.GetVariadicOutputMinArity = [](const OrtCustomOp*) { return 1; };
  op.GetVariadicInputHomogeneity = op.GetVariadicOutputHomogeneity = [](const OrtCustomOp*) { return 1; };
  op.GetStartVersion = [](const OrtCustomOp*) { return 1; };
  op.GetEndVersion = [](const OrtCustomOp*) { return INT32_MAX; };
  op.CreateKernelV2 = [](const OrtCustomOp* self, const OrtApi*, const OrtKernelInfo* info, void** kernel) {
    return guarded([&] { *kernel = new Kernel(*static_cast<const Op*>(self), info); });
  };
  op.KernelComputeV2 = [](void* kernel, OrtKernelContext* context) {
    return guarded([&] { static_cast<Kernel*>(kernel)->compute(context); });
  };
  op.KernelDestroy = [](void* kernel) { delete static_cast<Kernel*>(kernel); };
  return op;
}

// Sessions keep pointers into the domain, so it lives as long as the process.
OrtCustomOpDomain* make_domain(const OrtApi* given) {
  api = given;
  static const Op ops[] = {
      make_op(ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, false), make_op(ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16, false),
#ifdef CTPAD_WITH_CUDA
      make_op(ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, true), make_op(ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16, true),
#endif
  };
  OrtCustomOpDomain* domain = nullptr;
  check(api->CreateCustomOpDomain("ctpad", &domain));
  for (const Op& op : ops) check(api->CustomOpDomain_Add(domain, &op));
  return domain;
}

}  // namespace
}  // namespace ctpad

extern "C" CTPAD_EXPORT OrtStatus* RegisterCustomOps(OrtSessionOptions* options, const OrtApiBase* base) {
  const OrtApi* api = base->GetApi(ctpad::kApiVersion);
  if (!api) return base->GetApi(1)->CreateStatus(ORT_FAIL, "the ctpad kernel needs onnxruntime 1.17 or later");
  return ctpad::guarded([&] {
    static OrtCustomOpDomain* const domain = ctpad::make_domain(api);
    ctpad::check(api->AddCustomOpDomain(options, domain));
  });
}
