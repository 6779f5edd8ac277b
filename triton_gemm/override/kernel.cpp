// The kernel that replaces torch's own, for each of its products.
//
// A call into Python costs the host as much as a third of a cuBLAS call, even if Python only passes
// it on. So Python is asked once for each kind of call, and its answer is kept here: either "leave
// it to torch", or a plan's launches with the places where the addresses go.
//
// `extension.py` builds this file, and `native.py` declares the structures that it shares with it.

#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>

#include <atomic>
#include <cfloat>
#include <cmath>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

namespace {

using torch::jit::Stack;

// Shared with Python ------------------------------------------------------------------------------

struct alignas(64) TensorMap {  // CUtensorMap
  char bytes[128];
};

// Python passes these in, so that the build needs no CUDA headers.
struct Driver {
  int (*current_stream)(int32_t gpu, void** stream);
  int (*launch)(const void* config, void* function, void** parameters, void** extra);
  int (*replace_address)(TensorMap* map, void* address);
  int (*is_capturing)(void* stream, int* status);
  int (*stream_id)(void* stream, int64_t* id);
  int (*update_node)(void* graph, void* node, const void* description);
  int (*launch_graph)(void* graph, void* stream);
};

struct Tally {
  std::atomic<int64_t> calls, torch_ns, our_ns;
};

// A patch's source is the position of one of the operator's arguments, or one of these.
enum Source : int64_t { kStream = -1, kScratch = -2, kCounters = -3, kResult = -4 };

struct Patch {
  int64_t source, word, offset;
  int64_t map;  // which tensor map takes the address, or -1 if the word itself does
};

struct Step {
  void *function, *node;                    // the node is in the answer's graph, if it has one
  int64_t config, description, parameters;  // the words at which they start
};

constexpr int kTableWord = 5;  // where a node's description points at its parameters

struct Amounts {
  double matrices, flops, bytes_moved;

  bool is_under(const Amounts& limits) const {
    return matrices < limits.matrices && flops < limits.flops && bytes_moved < limits.bytes_moved;
  }
};

struct Answer {
  int64_t settings;  // under which Python decided
  Tally* tally;
  int64_t torch_ns, our_ns;
  int64_t out;  // the argument that takes the result, or kResult for a new tensor
  int64_t dtype, rank, shape[3];
  int64_t scratch_bytes;
  int64_t counters, stream_id;  // split-K's counters belong to one stream, and so does the graph
  void* graph;                  // of all the steps, or null
  std::atomic<int64_t>* graph_is_busy;
  Amounts batch_limits;  // every batch under these is left too, whatever its sizes
};

// The answers -------------------------------------------------------------------------------------

struct Operator;

struct Entry : Answer {
  const Operator* state;
  std::vector<int64_t> words;
  std::vector<TensorMap> maps;
  std::vector<Patch> patches;
  std::vector<Step> steps;  // none if the product is left to torch
};

using Kernel = std::shared_ptr<const c10::SafeKernelFunction>;

struct Operator {
  c10::DispatchKey key;
  c10::OperatorHandle python;  // takes the same arguments, and returns None to leave the product
  Kernel torchs;
  std::optional<c10::RegistrationHandleRAII> registration;
};

using Key = c10::SmallVector<int64_t, 48>;  // most need no allocation

struct KeyHash {
  size_t operator()(const Key& key) const noexcept {
    uint64_t hash = 0;
    for (int64_t word : key) hash = hash * 0x9E3779B97F4A7C15 + word;
    return hash;
  }
};

constexpr size_t kMostEntries = 16384;
constexpr char kName[] = "triton_gemm.enable";

// Never destroyed: other threads may still multiply while the process exits.
auto& mutex = *new std::mutex;
auto& operators = *new std::unordered_map<c10::OperatorHandle, Operator>;
auto& entries = *new std::unordered_map<Key, std::shared_ptr<const Entry>, KeyHash>;

Driver driver;
std::atomic<int64_t> settings;    // Python's, as one number; 0 is off
std::atomic<int64_t> generation;  // grows when the answers are forgotten
thread_local bool bypassed;
thread_local std::shared_ptr<Entry> answered;

// One call ----------------------------------------------------------------------------------------

struct Span {
  uintptr_t first, end;
};

Span span_of(const c10::TensorImpl& x, uintptr_t storage) {
  int64_t elements = x.numel();
  if (elements && !x.is_non_overlapping_and_dense()) {
    elements = 1;
    for (int64_t dim = 0; dim < x.dim(); ++dim) elements += (x.size(dim) - 1) * x.stride(dim);
  }
  uintptr_t first = storage + x.storage_offset() * x.itemsize();
  return {first, first + elements * x.itemsize()};
}

class Call {
 public:
  Call(const c10::OperatorHandle& op, Stack& stack)
      : op_(op), stack_(stack), count_(op.schema().arguments().size()) {}

  const c10::IValue& argument(size_t position) const {
    return stack_[stack_.size() - count_ + position];
  }

  Stack arguments() const { return {stack_.end() - count_, stack_.end()}; }

  void finish(c10::IValue result) {
    torch::jit::drop(stack_, count_);
    stack_.push_back(std::move(result));
  }

  // What Python's answer depends on, apart from the arguments' sizes, layouts and values.
  Key kind(int64_t current_settings) const {
    const auto& a = argument(first_operand()).toTensor();
    bool has_precision = a.scalar_type() == at::kFloat || a.is_complex();  // it is slow to read
    const auto& context = at::globalContext();
    return {
        current_settings,
        generation,
        static_cast<int64_t>(std::hash<c10::OperatorHandle>{}(op_)),
        a.get_device(),
        static_cast<int64_t>(a.scalar_type()),
        context.deterministicAlgorithms(),
        has_precision ? static_cast<int64_t>(context.float32Precision(at::Float32Backend::CUDA,
                                                                      at::Float32Op::MATMUL))
                      : 0,
    };
  }

  // Upper bounds, for a batch whose operands are not broadcast. Lowering would fold such a batch.
  std::optional<Amounts> batch() const {
    size_t first = first_operand();
    if (!argument(first + 1).isTensor()) return {};
    const auto &a = argument(first).toTensor(), &b = argument(first + 1).toTensor();
    if (a.dim() != 3 || b.dim() != 3 || a.size(0) < 2 || !a.stride(0) || !b.stride(0)) return {};
    double matrices = a.size(0), m = a.size(1), k = a.size(2), n = b.size(2);
    // An addend and a result may each be twice as wide as the operands.
    return Amounts{matrices, (a.is_complex() ? 8 : 2) * matrices * m * n * k,
                   matrices * (m * k + k * n + 4 * m * n) * a.itemsize()};
  }

  // Everything that Python's answer depends on. Empty if a tensor has no memory to describe.
  Key key(int64_t current_settings) {
    if (auto device = argument(0).toTensor().device(); device.is_cuda()) {
      driver.current_stream(device.index(), &stream_);
    }
    Key key = kind(current_settings);
    key.push_back(reinterpret_cast<int64_t>(stream_));
    c10::SmallVector<Span, 8> spans;
    for (size_t position = 0; position < count_; ++position) {
      const auto& value = argument(position);
      if (value.isTensor()) {
        const auto& x = *value.toTensor().unsafeGetTensorImpl();
        const auto& storage = x.unsafe_storage();
        if (!storage) {
          key.clear();
          return key;
        }
        auto start = reinterpret_cast<uintptr_t>(storage.data());
        Span span = spans.emplace_back(span_of(x, start));
        bool is_freed = span.end > start + storage.nbytes();
        // b follows a in every schema. If they start at one address, the plan may read only one.
        bool is_aliased = spans.size() > 1 && spans[spans.size() - 2].first == span.first;
        int64_t flags = (span.first % 16 == 0) | is_freed << 1 | is_aliased << 2;
        int64_t device = static_cast<uint8_t>(x.get_device());
        int64_t dtype = static_cast<int64_t>(x.dtype().toScalarType());
        auto sizes = x.sizes(), strides = x.strides();
        key.push_back(x.key_set().raw_repr());
        key.push_back(sizes.size() << 24 | device << 16 | dtype << 8 | flags);
        for (int64_t size : sizes) key.push_back(size);
        for (int64_t stride : strides) key.push_back(stride);
      } else if (op_.schema().arguments()[position].type()->kind() == c10::NumberType::Kind) {
        // alpha and beta are patched in, like addresses. A complex one is left, as a NaN is.
        double x = value.isComplexDouble() ? NAN : value.toScalar().toDouble();
        key.push_back(x == 0 ? -2 : x == 1 ? -3 : std::abs(x) <= FLT_MAX ? -4 : -5);
      } else {
        key.push_back(value.isNone() ? -1 : value.isBool() ? value.toBool() : value.toInt());
      }
    }
    if (op_.schema().is_mutable()) {
      Span out = op_.schema().arguments().back().is_out() ? spans.back() : spans.front();
      for (Span x : spans) {
        key.push_back(x.first == out.first ? 2 : x.first < out.end && out.first < x.end);
      }
    }
    return key;
  }

  // Returns false, with nothing written, in the rare cases that only Python handles.
  bool launch(const Entry& entry) {
    auto options = argument(0).toTensor().options();
    c10::DeviceGuard guard(options.device());
    bool is_its_stream = (entry.counters || entry.graph) && is_on_stream(entry.stream_id);
    if (entry.counters && !is_its_stream) return false;

    at::Tensor result, scratch;
    try {
      auto shape = at::IntArrayRef(entry.shape, entry.rank);
      result = entry.out != kResult
                   ? argument(entry.out).toTensor()
                   : at::empty(shape, options.dtype(static_cast<at::ScalarType>(entry.dtype)));
      if (entry.scratch_bytes) scratch = at::empty({entry.scratch_bytes}, options.dtype(at::kByte));
    } catch (const c10::OutOfMemoryError&) {
      return false;
    }
    auto out = reinterpret_cast<int64_t>(result.mutable_data_ptr());

    auto words = entry.words;
    auto maps = entry.maps;
    std::vector<void*> parameters(words.size());
    for (size_t word = 0; word < words.size(); ++word) parameters[word] = &words[word];
    for (const Patch& patch : entry.patches) {
      int64_t value = patch.offset;
      switch (patch.source) {
        case kStream: value += reinterpret_cast<int64_t>(stream_); break;
        case kScratch: value += scratch.defined() ? bits_of(scratch) : 0; break;
        case kCounters: value += entry.counters; break;
        case kResult: value += out; break;
        default: value += bits_of(argument(patch.source));
      }
      if (patch.map < 0) {
        words[patch.word] = value;
      } else {
        if (driver.replace_address(&maps[patch.map], reinterpret_cast<void*>(value))) return false;
        parameters[patch.word] = &maps[patch.map];
      }
    }
    bool is_graphed = is_its_stream && replay(entry, words.data(), parameters.data());
    for (size_t i = 0; !is_graphed && i < entry.steps.size(); ++i) {
      const Step& step = entry.steps[i];
      void** table = &parameters[step.parameters];
      int status = driver.launch(&words[step.config], step.function, table, {});
      if (status && i == 0) return false;  // a new thread has no context yet
      TORCH_CHECK(!status, "CUDA error ", status, " from the driver");
    }
    finish(std::move(result));
    return true;
  }

 private:
  // `baddbmm` has more arguments than any form of `bmm`, and starts with its addend.
  size_t first_operand() const { return count_ > 4; }

  static int64_t bits_of(const c10::IValue& value) {
    if (value.isTensor()) return reinterpret_cast<int64_t>(value.toTensor().const_data_ptr());
    return c10::bit_cast<int64_t>(value.toScalar().toDouble());
  }

  // One graph costs the host less than two launches (`runtime/graphs.py`). Returns false, with
  // nothing enqueued, if another thread has the graph or the driver refuses.
  bool replay(const Entry& entry, int64_t* words, void** parameters) const {
    if (!entry.graph || entry.graph_is_busy->exchange(1)) return false;
    int status = 0;
    for (const Step& step : entry.steps) {
      int64_t* description = words + step.description;
      description[kTableWord] = reinterpret_cast<int64_t>(parameters + step.parameters);
      status |= driver.update_node(entry.graph, step.node, description);
    }
    if (!status) status = driver.launch_graph(entry.graph, stream_);
    *entry.graph_is_busy = 0;
    return !status;
  }

  bool is_on_stream(int64_t wanted) const {
    int capturing = 0;
    int64_t id = 0;
    return !driver.is_capturing(stream_, &capturing) && !capturing &&
           !driver.stream_id(stream_, &id) && id == wanted;
  }

  const c10::OperatorHandle& op_;
  Stack& stack_;
  size_t count_;
  void* stream_ = nullptr;
};

// The kernel --------------------------------------------------------------------------------------

void register_kernel(const c10::OperatorHandle& op, Operator& state);

void count(const Answer& answer) {
  answer.tally->calls += 1;
  answer.tally->torch_ns += answer.torch_ns;
  answer.tally->our_ns += answer.our_ns;
}

// If the answer is to leave the product, this counts it and sets `torchs`, all under one lock.
std::shared_ptr<const Entry> find(const Key& key, Kernel& torchs, const Amounts* batch = nullptr) {
  std::lock_guard lock(mutex);
  auto found = entries.find(key);
  if (found == entries.end()) return nullptr;
  const Entry& entry = *found->second;
  if (!entry.steps.empty()) return found->second;
  if (!batch || batch->is_under(entry.batch_limits)) {
    count(entry);
    torchs = entry.state->torchs;
  }
  return nullptr;
}

const Operator& state_of(const c10::OperatorHandle& op) {
  std::lock_guard lock(mutex);
  return operators.at(op);
}

Kernel kernel_under_ours(const c10::OperatorHandle& op) {
  std::lock_guard lock(mutex);
  return operators.at(op).torchs;
}

// Returns whether Python computed the product.
bool ask_python(const c10::OperatorHandle& op, Call& call, const Key& key) {
  Stack reply = call.arguments();
  const Operator& state = state_of(op);
  answered = nullptr;
  state.python.redispatchBoxed(c10::DispatchKeySet(state.key), &reply);

  // The key differs now if `out` was resized, or if another thread changed a setting meanwhile.
  if (auto entry = std::move(answered); entry && key == call.key(entry->settings)) {
    entry->state = &state;
    std::lock_guard lock(mutex);
    if (entries.size() >= kMostEntries) entries.clear();
    entries[key] = entry;
    if (entry->batch_limits.matrices) entries[call.kind(entry->settings)] = entry;
  }
  if (reply[0].isNone()) return false;
  call.finish(std::move(reply[0]));
  return true;
}

// Returns the kernel that is to compute the product, or none if we have.
Kernel serve(const c10::OperatorHandle& op, Stack& stack) {
  int64_t current = settings;
  if (!current || bypassed) return kernel_under_ours(op);
  Call call(op, stack);
  Kernel torchs;
  // Attention's sizes change with each token, and asking about each would take too long.
  if (auto batch = call.batch()) find(call.kind(current), torchs, &*batch);
  if (torchs) return torchs;
  Key key = call.key(current);
  if (key.empty()) return kernel_under_ours(op);
  if (auto entry = find(key, torchs); entry && call.launch(*entry)) {
    count(*entry);
    return nullptr;
  }
  return torchs || ask_python(op, call, key) ? torchs : kernel_under_ours(op);
}

// It has no functor, because torch does not update its table of kernels atomically: a thread that
// calls while the kernel is being replaced may get this function with the other kernel's functor.
void kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  Kernel torchs = serve(op, *stack);
  if (!torchs) return;
  try {
    torchs->callBoxed(op, keys, stack);
  } catch (const c10::Error& error) {
    // The kernel under ours was another library's, which has removed it. Find the next one.
    if (error.msg() != "SafeKernelFunction has been invalidated " + torchs->debug()) throw;
    std::unique_lock lock(mutex);
    if (Operator& state = operators.at(op); state.registration) register_kernel(op, state);
    lock.unlock();
    op.redispatchBoxed(keys, stack);
  }
}

struct IgnoreWarnings : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

void register_kernel(const c10::OperatorHandle& op, Operator& state) {
  state.registration.reset();
  state.torchs =
      std::make_shared<c10::SafeKernelFunction>(op.getComputedKernelForDispatchKey(state.key));
  IgnoreWarnings ignore;  // torch warns of any override
  c10::WarningUtils::WarningHandlerGuard guard(&ignore);
  state.registration = c10::Dispatcher::singleton().registerImpl(
      op.operator_name(), state.key, c10::KernelFunction::makeFromBoxedFunction<&kernel>(),
      std::nullopt, nullptr, kName);
}

}  // namespace

// What Python calls -------------------------------------------------------------------------------

extern "C" {

void use_driver(const Driver* functions) { driver = *functions; }

void set_settings(int64_t value) { settings = value; }

void bypass_in_this_thread(bool value) { bypassed = value; }

void install(const char* name, const char* overload, const char* python_name, const char* key) {
  auto& dispatcher = c10::Dispatcher::singleton();
  auto op = dispatcher.findSchemaOrThrow(name, overload);
  Operator first{c10::parseDispatchKey(key), dispatcher.findSchemaOrThrow(python_name, "")};
  std::lock_guard lock(mutex);
  Operator& state = operators.try_emplace(op, std::move(first)).first->second;
  if (!state.registration) register_kernel(op, state);
}

// A later override may pass its calls on to ours, which must then stay, and pass them on in turn.
void uninstall() {
  std::lock_guard lock(mutex);
  for (auto& [op, state] : operators) {
    if (op.getComputedKernelForDispatchKey(state.key).debug() == kName) state.registration.reset();
  }
}

// Python's answer to the call that this thread is asking about. `counts` are the arrays' lengths.
void answer(const Answer* answer, const int64_t counts[4], const int64_t* words, const char* maps,
            const Patch* patches, const Step* steps) {
  auto entry = std::make_shared<Entry>(Entry{*answer});
  entry->words.assign(words, words + counts[0]);
  entry->maps.resize(counts[1]);
  std::copy_n(maps, counts[1] * sizeof(TensorMap), reinterpret_cast<char*>(entry->maps.data()));
  entry->patches.assign(patches, patches + counts[2]);
  entry->steps.assign(steps, steps + counts[3]);
  answered = entry;
}

void count_one(const Answer* answer) { count(*answer); }

void forget() {
  std::lock_guard lock(mutex);
  generation += 1;
  entries.clear();
}
}
