/* cuDNN 9 and CUDA graphs, as far as a session on the null libraries needs them to run. They compute nothing.
 *
 * Every convolution is offered two engines: first one on tensor cores, then a plain one. Each engine that is run, and
 * each capture and replay of a graph, is named on a line of the file $PRETEND_CUDNN_LOG. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum Engine { kTensorCore, kPlain, kEngines };
enum Attribute {
  kHeuristicResults = 202,
  kEngineOfConfig = 300,
  kConfigOfPlan = 401,
  kEngineCount = 802,
  kEngineIndex = 1301,
  kNumericalNote = 1303,
};
enum Type { kInt64 = 3, kInt32 = 23 };

/* All that any descriptor remembers is the engine that it stands for. */
typedef int64_t* Descriptor;

static int names_a_descriptor(int attribute) { return attribute == kEngineOfConfig || attribute == kConfigOfPlan; }

long cudnnGetCudartVersion(void) { return 13000; }

long cudnnBackendCreateDescriptor(int kind, Descriptor* made) {
  *made = calloc(1, sizeof(int64_t));
  return 0;
}

long cudnnBackendSetAttribute(Descriptor self, int attribute, int type, int64_t count, const void* given) {
  if (attribute == kEngineIndex) *self = *(const int64_t*)given;
  if (names_a_descriptor(attribute)) *self = **(const Descriptor*)given;
  return 0;
}

static int64_t how_many(Descriptor self, int attribute, int type, int has_room) {
  if (attribute == kHeuristicResults) return kEngines;
  if (attribute == kNumericalNote) return *self == kTensorCore;
  return has_room && (names_a_descriptor(attribute) || type == kInt64 || type == kInt32);
}

long cudnnBackendGetAttribute(Descriptor self, int attribute, int type, int64_t room, int64_t* count, void* answers) {
  const int has_room = answers && room;
  int64_t total = how_many(self, attribute, type, has_room);
  if (has_room && total > room) total = room;
  if (count) *count = total;
  for (int64_t index = 0; has_room && index < total; ++index) {
    if (attribute == kHeuristicResults || names_a_descriptor(attribute)) {
      *((Descriptor*)answers)[index] = attribute == kHeuristicResults ? index : *self;
    } else if (type == kInt64) {
      *(int64_t*)answers = attribute == kEngineIndex ? *self : attribute == kEngineCount ? kEngines : 0;
    } else {
      *(int32_t*)answers = 0; /* as a numerical note, this says "tensor cores" */
    }
  }
  return 0;
}

static long note(const char* event) {
  const char* path = getenv("PRETEND_CUDNN_LOG");
  FILE* log = path ? fopen(path, "a") : NULL;
  if (!log) return 0;
  fprintf(log, "%s\n", event);
  return fclose(log);
}

long cudnnBackendExecute(void* handle, Descriptor plan, void* tensors) {
  return note(*plan == kTensorCore ? "tensor-core" : "plain");
}

/* The provider sizes its buffers by these answers. */
long cudnnGetReductionIndicesSize(void* handle, void* reduction, void* x, void* y, size_t* bytes) { return *bytes = 0; }
long cudnnGetReductionWorkspaceSize(void* handle, void* reduction, void* x, void* y, size_t* bytes) { return *bytes = 0; }
long cudnnGetRNNTempSpaceSizes(void* handle, void* rnn, int mode, void* x, size_t* work, size_t* reserve) {
  return *work = *reserve = 0;
}

/* A graph is any address but null. A replay does nothing. */
static int is_capturing;
long cudaStreamBeginCapture(void* stream, int mode) { return is_capturing = 1, 0; }
long cudaStreamIsCapturing(void* stream, int* status) { return *status = is_capturing, 0; }
long cudaStreamEndCapture(void* stream, void** graph) { return is_capturing = 0, *graph = graph, note("capture"); }
long cudaGraphInstantiate(void** executable) { return *executable = executable, 0; }
long cudaGraphLaunch(void* executable, void* stream) { return note("replay"); }
