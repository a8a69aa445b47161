// Runs each case on every CPU path that this processor has, in both tilings, and fails unless all bits agree.
// With an argument, it prints the paths' names instead.
#include "cases.h"
#include "cpu/kernel.h"

int main(int count, char**) {
  using namespace ctpad;
  if (count > 1) {
    for (const Path& path : usable_paths()) std::puts(path.name);
    return 0;
  }
  const auto backwards = [](size_t tasks, const std::function<void(size_t)>& task) {
    while (tasks) task(--tasks);
  };
  for (Case item; item.read();) {
    std::vector<Bytes> results;
    PackedWeights packed;
    for (const Path& path : usable_paths()) {
      for (Tiling tiling : {Tiling::kStrips, Tiling::kPatches}) {
        Bytes& y = results.emplace_back(item.output_bytes, static_cast<char>(results.size() + 1));
        run_on_cpu(item.p, {item.x.data(), item.w.data(), item.bias_or_null(), y.data()}, packed, path, tiling,
                   backwards);
        require(y == results.front() ? nullptr : path.name);
      }
    }
    write_result(results.front());
  }
}
