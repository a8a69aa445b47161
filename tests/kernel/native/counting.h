// Groups the emulated threads' memory accesses into the requests of their warps, and counts what those would cost.
#pragma once

#include <algorithm>
#include <map>
#include <set>

#include "shim.h"

namespace counting {

enum Kind { kInputs, kWeights, kOutputs, kShared, kKinds };

struct Request {
  Kind kind;
  size_t bytes;
  std::map<unsigned, uintptr_t> addresses;  // by lane
};

struct Totals {
  long requests, cost, least;  // sectors of 32 bytes, or passes through the 32 banks of shared memory
};

inline bool is_on;
inline Totals totals[kKinds];
inline std::map<std::pair<unsigned, unsigned>, unsigned> made;  // by block and thread
inline std::map<std::tuple<unsigned, unsigned, unsigned>, Request> requests;  // by block, warp and turn

inline void observe(Kind kind, bool is_active, const void* address, size_t bytes) {
  if (!is_on) return;
  const unsigned turn = made[{blockIdx.x, threadIdx.x}]++;
  if (!is_active) return;
  Request& request = requests.try_emplace({blockIdx.x, threadIdx.x / 32, turn}, Request{kind, bytes, {}}).first->second;
  if (request.kind != kind || request.bytes != bytes) std::abort();  // the warp's threads have parted ways
  request.addresses[threadIdx.x % 32] = reinterpret_cast<uintptr_t>(address);
}

inline void add_global(const Request& request) {
  std::set<uintptr_t> sectors, distinct;
  for (const auto& [lane, address] : request.addresses) sectors.insert(address / 32), distinct.insert(address);
  totals[request.kind].cost += sectors.size();
  totals[request.kind].least += (distinct.size() * request.bytes + 31) / 32;
}

// One pass serves 128 bytes, so wider accesses go by half or quarter warps. Lanes that read one word share it.
inline void add_shared(const Request& request) {
  std::map<unsigned, std::map<unsigned, std::set<uintptr_t>>> words;  // by part of the warp, and bank
  for (const auto& [lane, address] : request.addresses) {
    for (uintptr_t word = address / 4; word < (address + request.bytes) / 4; ++word) {
      words[lane * request.bytes / 128][word % 32].insert(word);
    }
  }
  for (const auto& [part, banks] : words) {
    size_t passes = 0;
    for (const auto& [bank, wanted] : banks) passes = std::max(passes, wanted.size());
    totals[kShared].cost += passes;
    ++totals[kShared].least;
  }
}

// One line for each kind: requests, their cost, and the least that it could be.
inline void report(FILE* file) {
  for (const auto& [key, request] : requests) {
    ++totals[request.kind].requests;
    request.kind == kShared ? add_shared(request) : add_global(request);
  }
  for (Totals& total : totals) std::fprintf(file, "%ld %ld %ld\n", total.requests, total.cost, total.least), total = {};
  requests.clear();
  made.clear();
}

}  // namespace counting

#define CTPAD_OBSERVE(kind, is_active, address) counting::observe(counting::kind, is_active, address, sizeof *(address))
