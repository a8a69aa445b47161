// The few parts of onnxruntime's C interface that we use, so that building needs none of its headers. Its table of
// functions only ever grows. tests/kernel/native/check_api.cc holds every line here against the real header.
#pragma once

#include <cstddef>
#include <cstdint>

#ifndef ORT_API_VERSION  // that test has the real types
struct OrtApi;
struct OrtApiBase;
struct OrtCustomOp;
struct OrtCustomOpDomain;
struct OrtKernelContext;
struct OrtKernelInfo;
struct OrtSessionOptions;
struct OrtShapeInferContext;
struct OrtStatus;
struct OrtTensorTypeAndShapeInfo;
struct OrtValue;
enum ONNXTensorElementDataType : int {};
enum OrtCustomOpInputOutputCharacteristic : int {};
enum OrtErrorCode : int {};
enum OrtMemType : int {};
#endif

// Each function's place in the table, its name, its result and its parameters.
#define CTPAD_ORT_FUNCTIONS(F)                                                                                    \
  F(0, CreateStatus, OrtStatus*, OrtErrorCode, const char*)                                                       \
  F(2, GetErrorMessage, const char*, const OrtStatus*)                                                            \
  F(26, CreateCustomOpDomain, OrtStatus*, const char*, OrtCustomOpDomain**)                                       \
  F(27, CustomOpDomain_Add, OrtStatus*, OrtCustomOpDomain*, const OrtCustomOp*)                                   \
  F(28, AddCustomOpDomain, OrtStatus*, OrtSessionOptions*, OrtCustomOpDomain*)                                    \
  F(51, GetTensorMutableData, OrtStatus*, OrtValue*, void**)                                                      \
  F(60, GetTensorElementType, OrtStatus*, const OrtTensorTypeAndShapeInfo*, ONNXTensorElementDataType*)           \
  F(61, GetDimensionsCount, OrtStatus*, const OrtTensorTypeAndShapeInfo*, size_t*)                                \
  F(62, GetDimensions, OrtStatus*, const OrtTensorTypeAndShapeInfo*, int64_t*, size_t)                            \
  F(65, GetTensorTypeAndShape, OrtStatus*, const OrtValue*, OrtTensorTypeAndShapeInfo**)                          \
  F(85, KernelInfoGetAttribute_float, OrtStatus*, const OrtKernelInfo*, const char*, float*)                      \
  F(86, KernelInfoGetAttribute_int64, OrtStatus*, const OrtKernelInfo*, const char*, int64_t*)                    \
  F(87, KernelInfoGetAttribute_string, OrtStatus*, const OrtKernelInfo*, const char*, char*, size_t*)             \
  F(88, KernelContext_GetInputCount, OrtStatus*, const OrtKernelContext*, size_t*)                                \
  F(90, KernelContext_GetInput, OrtStatus*, const OrtKernelContext*, size_t, const OrtValue**)                    \
  F(91, KernelContext_GetOutput, OrtStatus*, OrtKernelContext*, size_t, const int64_t*, size_t, OrtValue**)       \
  F(93, ReleaseStatus, void, OrtStatus*)                                                                          \
  F(99, ReleaseTensorTypeAndShapeInfo, void, OrtTensorTypeAndShapeInfo*)                                          \
  F(162, KernelInfoGetAttributeArray_float, OrtStatus*, const OrtKernelInfo*, const char*, float*, size_t*)       \
  F(163, KernelInfoGetAttributeArray_int64, OrtStatus*, const OrtKernelInfo*, const char*, int64_t*, size_t*)     \
  F(193, KernelContext_GetGPUComputeStream, OrtStatus*, const OrtKernelContext*, void**)                          \
  F(249, KernelInfoGetConstantInput_tensor, OrtStatus*, const OrtKernelInfo*, size_t, int*, const OrtValue**)     \
  F(274, KernelContext_ParallelFor, OrtStatus*, const OrtKernelContext*, void (*)(void*, size_t), size_t, size_t, void*)

// The members of a custom op after its version, in their order.
#define CTPAD_ORT_CALLBACKS(F)                                                                     \
  F(CreateKernel, void*, const OrtCustomOp*, const OrtApi*, const OrtKernelInfo*)                  \
  F(GetName, const char*, const OrtCustomOp*)                                                      \
  F(GetExecutionProviderType, const char*, const OrtCustomOp*)                                     \
  F(GetInputType, ONNXTensorElementDataType, const OrtCustomOp*, size_t)                           \
  F(GetInputTypeCount, size_t, const OrtCustomOp*)                                                 \
  F(GetOutputType, ONNXTensorElementDataType, const OrtCustomOp*, size_t)                          \
  F(GetOutputTypeCount, size_t, const OrtCustomOp*)                                                \
  F(KernelCompute, void, void*, OrtKernelContext*)                                                 \
  F(KernelDestroy, void, void*)                                                                    \
  F(GetInputCharacteristic, OrtCustomOpInputOutputCharacteristic, const OrtCustomOp*, size_t)      \
  F(GetOutputCharacteristic, OrtCustomOpInputOutputCharacteristic, const OrtCustomOp*, size_t)     \
  F(GetInputMemoryType, OrtMemType, const OrtCustomOp*, size_t)                                    \
  F(GetVariadicInputMinArity, int, const OrtCustomOp*)                                             \
  F(GetVariadicInputHomogeneity, int, const OrtCustomOp*)                                          \
  F(GetVariadicOutputMinArity, int, const OrtCustomOp*)                                            \
  F(GetVariadicOutputHomogeneity, int, const OrtCustomOp*)                                         \
  F(CreateKernelV2, OrtStatus*, const OrtCustomOp*, const OrtApi*, const OrtKernelInfo*, void**)   \
  F(KernelComputeV2, OrtStatus*, void*, OrtKernelContext*)                                         \
  F(InferOutputShapeFn, OrtStatus*, const OrtCustomOp*, OrtShapeInferContext*)                     \
  F(GetStartVersion, int, const OrtCustomOp*)                                                      \
  F(GetEndVersion, int, const OrtCustomOp*)

// Our name for each constant, and its type, its value and its real name.
#define CTPAD_ORT_CONSTANTS(F)                                                           \
  F(kFloat32, ONNXTensorElementDataType, 1, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT)         \
  F(kFloat16, ONNXTensorElementDataType, 10, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16)      \
  F(kRequired, OrtCustomOpInputOutputCharacteristic, 0, INPUT_OUTPUT_REQUIRED)           \
  F(kOptional, OrtCustomOpInputOutputCharacteristic, 1, INPUT_OUTPUT_OPTIONAL)           \
  F(kInvalidArgument, OrtErrorCode, 2, ORT_INVALID_ARGUMENT)                             \
  F(kProvidersMemory, OrtMemType, 0, OrtMemTypeDefault)

namespace ctpad::ort {

constexpr uint32_t kApiVersion = 17;  // the first with KernelContext_ParallelFor

#define CTPAD_CONSTANT(name, Type, value, real_name) constexpr Type name = static_cast<Type>(value);
CTPAD_ORT_CONSTANTS(CTPAD_CONSTANT)

struct ApiBase {
  const OrtApi* (*GetApi)(uint32_t version);
};

struct CustomOp {
  uint32_t version;
#define CTPAD_CALLBACK(name, Result, ...) Result (*name)(__VA_ARGS__);
  CTPAD_ORT_CALLBACKS(CTPAD_CALLBACK)
  void* of_later_versions[8];  // null, should a release read further than `version` allows
};

struct Api {
  const OrtApi* table;

#define CTPAD_FUNCTION(index, name, Result, ...)                                          \
  template <typename... Arguments>                                                        \
  Result name(Arguments... arguments) const {                                             \
    return reinterpret_cast<Result (*const*)(__VA_ARGS__)>(table)[index](arguments...);   \
  }
  CTPAD_ORT_FUNCTIONS(CTPAD_FUNCTION)
};

}  // namespace ctpad::ort
