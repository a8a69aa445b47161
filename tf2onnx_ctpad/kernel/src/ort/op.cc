// ctpad::PaddedConvTranspose as an onnxruntime custom op: attributes and shapes in, a status out.
#include "build_facts.h"
#include "cpu/kernel.h"
#include "ort/reading.h"

namespace ctpad::ort {
namespace {

struct Op : CustomOp {
  ONNXTensorElementDataType type;
  bool on_cuda;
};

const Op& ours(const OrtCustomOp* op) { return *reinterpret_cast<const Op*>(op); }

class Kernel {
 public:
  Kernel(const Op& op, const OrtKernelInfo* info)
      : op_(op),
        strides_(info, "strides", 1),
        dilations_(info, "dilations", 1),
        pads_(info, "pads", 0),
        output_padding_(info, "output_padding", 0),
        kernel_shape_(info, "kernel_shape", 1) {
    // onnxruntime does not tell a custom op the model's opset. So from version 2 on, each node states it as well.
    int64_t version = 1;
    succeeded(api.KernelInfoGetAttribute_int64(info, "op_version", &version));
    require(version == CTPAD_OP_VERSION && !is_no_integer(info, "op_version"),
            "this node is of a later version than this library knows. Build it from a newer tf2onnx-ctpad");
    if (!succeeded(api.KernelInfoGetAttribute_int64(info, "group", &groups_))) groups_ = 1;
    require(!is_no_integer(info, "group") && groups_ >= 1 && groups_ <= kMaxExtent,
            "group must be an integer between 1 and 2^29");
    char auto_pad[16] = "NOTSET";
    size_t size = sizeof auto_pad;
    succeeded(api.KernelInfoGetAttribute_string(info, "auto_pad", auto_pad, &size));
    require(std::string(auto_pad) == "NOTSET" && !AxisList(info, "output_shape", 0).given(),
            "auto_pad and output_shape are not taken: give pads");
    int is_constant = 0;
    const OrtValue* ignored = nullptr;
    weights_are_constant_ =
        succeeded(api.KernelInfoGetConstantInput_tensor(info, 1, &is_constant, &ignored)) && is_constant;
  }

#ifdef CTPAD_WITH_CUDA
  ~Kernel() { ctpad_cuda_release(on_device_); }
#endif

  void compute(OrtKernelContext* context) {
    const Tensor x(context, 0, op_.type), w(context, 1, op_.type), bias(context, 2, op_.type);
    const CtpadProblem raw = describe(x, w, bias);
    Problem problem;
    if (const char* error = validate(&raw, problem)) throw std::invalid_argument(error);

    Integers shape{raw.batch, raw.out_channels};
    shape.insert(shape.end(), raw.out_size + 5 - x.shape.size(), raw.out_size + 3);
    OrtValue* output = nullptr;
    void* y = nullptr;
    check(api.KernelContext_GetOutput(context, 0, shape.data(), shape.size(), &output));
    check(api.GetTensorMutableData(output, &y));
    if (problem.batch == 0) return;
    const Tensors tensors{x.data, w.data, bias.data, y};
#ifdef CTPAD_WITH_CUDA
    if (op_.on_cuda) return compute_on_cuda(context, raw, tensors);
#endif
    const auto on_pool = [context](size_t count, const std::function<void(size_t)>& task) {
      const auto call = [](void* work, size_t i) { (*static_cast<const std::function<void(size_t)>*>(work))(i); };
      check(api.KernelContext_ParallelFor(context, +call, count, 0, const_cast<std::function<void(size_t)>*>(&task)));
    };
    const Path& path = usable_paths().front();
    PackedWeights for_this_run;
    run_on_cpu(problem, tensors, weights_are_constant_ ? on_host_ : for_this_run, path, best_tiling(problem, path),
               on_pool);
  }

 private:
#ifdef CTPAD_WITH_CUDA
  void compute_on_cuda(OrtKernelContext* context, const CtpadProblem& problem, const Tensors& tensors) {
    const auto check_cuda = [](const char* error) {
      if (error) throw std::runtime_error(error);
    };
    void* stream = nullptr;
    check(api.KernelContext_GetGPUComputeStream(context, &stream));
    if (!weights_are_constant_) {
      return check_cuda(ctpad_cuda_run(&problem, tensors.x, tensors.w, tensors.bias, tensors.y, stream));
    }
    const std::lock_guard<std::mutex> lock(packing_);
    if (!on_device_) check_cuda(ctpad_cuda_pack(&problem, tensors.w, &on_device_, stream));
    check_cuda(ctpad_cuda_run_packed(&problem, tensors.x, on_device_, tensors.bias, tensors.y, stream));
  }
#endif

  CtpadProblem describe(const Tensor& x, const Tensor& w, const Tensor& bias) const {
    require(x.shape.size() >= 3 && x.shape.size() <= 5, "the input must have rank 3, 4 or 5");
    require(w.shape.size() == x.shape.size(), "the weights must have the input's rank");
    require(w.shape[0] == x.shape[1], "the weights' first size must be the input's channels");
    for (const Tensor* tensor : {&x, &w}) {  // an empty tensor can claim any size, which would overflow below
      for (int64_t size : tensor->shape) require(size <= kMaxElements, "a size of 2^31 or more is too large");
    }
    CtpadProblem p{op_.type == kFloat16,
                   x.shape[0],
                   x.shape[1],
                   w.shape[1] * groups_,
                   groups_,
                   {1, 1, 1},
                   {1, 1, 1},
                   {1, 1, 1},
                   {1, 1, 1},
                   {0, 0, 0},
                   {1, 1, 1}};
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
  PackedWeights on_host_;
  std::mutex packing_;
  void* on_device_ = nullptr;
};

Op make_op(ONNXTensorElementDataType type, bool on_cuda) {
  Op op{};
  op.type = type;
  op.on_cuda = on_cuda;
  op.version = kApiVersion;
  // The CUDA provider drops nodes called ConvTranspose with asymmetric pads in any domain, hence another name.
  op.GetName = [](const OrtCustomOp*) { return "PaddedConvTranspose"; };
  op.GetExecutionProviderType = [](const OrtCustomOp* self) {
    return ours(self).on_cuda ? "CUDAExecutionProvider" : "CPUExecutionProvider";
  };
  op.GetInputTypeCount = [](const OrtCustomOp*) -> size_t { return 3; };
  op.GetOutputTypeCount = [](const OrtCustomOp*) -> size_t { return 1; };
  op.GetInputType = op.GetOutputType = [](const OrtCustomOp* self, size_t) { return ours(self).type; };
  op.GetInputCharacteristic = [](const OrtCustomOp*, size_t index) { return index == 2 ? kOptional : kRequired; };
  op.GetOutputCharacteristic = [](const OrtCustomOp*, size_t) { return kRequired; };
  op.GetInputMemoryType = [](const OrtCustomOp*, size_t) { return kProvidersMemory; };
  op.GetVariadicInputMinArity = op.GetVariadicOutputMinArity = [](const OrtCustomOp*) { return 1; };
  op.GetVariadicInputHomogeneity = op.GetVariadicOutputHomogeneity = [](const OrtCustomOp*) { return 1; };
  op.GetStartVersion = [](const OrtCustomOp*) { return 1; };
  op.GetEndVersion = [](const OrtCustomOp*) { return CTPAD_OP_VERSION; };
  op.CreateKernelV2 = [](const OrtCustomOp* self, const OrtApi*, const OrtKernelInfo* info, void** kernel) {
    return guarded([&] { *kernel = new Kernel(ours(self), info); });
  };
  op.KernelComputeV2 = [](void* kernel, OrtKernelContext* context) {
    return guarded([&] { static_cast<Kernel*>(kernel)->compute(context); });
  };
  op.KernelDestroy = [](void* kernel) { delete static_cast<Kernel*>(kernel); };
  return op;
}

// Sessions keep pointers into the domain, so it lives as long as the process.
OrtCustomOpDomain* make_domain(const OrtApi* given) {
  api = {given};
  static const Op ops[] = {
      make_op(kFloat32, false),
      make_op(kFloat16, false),
#ifdef CTPAD_WITH_CUDA
      make_op(kFloat32, true),
      make_op(kFloat16, true),
#endif
  };
  OrtCustomOpDomain* domain = nullptr;
  check(api.CreateCustomOpDomain("ctpad", &domain));
  for (const Op& op : ops) check(api.CustomOpDomain_Add(domain, reinterpret_cast<const OrtCustomOp*>(&op)));
  return domain;
}

}  // namespace
}  // namespace ctpad::ort

extern "C" CTPAD_EXPORT OrtStatus* RegisterCustomOps(OrtSessionOptions* options, const OrtApiBase* given) {
  using namespace ctpad::ort;
  const ApiBase* const base = reinterpret_cast<const ApiBase*>(given);
  const OrtApi* const table = base->GetApi(kApiVersion);
  if (!table)
    return Api{base->GetApi(1)}.CreateStatus(kInvalidArgument, "the ctpad kernel needs onnxruntime 1.17 or later");
  return guarded([&] {
    static OrtCustomOpDomain* const domain = make_domain(table);
    check(api.AddCustomOpDomain(options, domain));
  });
}
