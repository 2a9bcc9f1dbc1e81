// A device that torch's dispatcher takes for CUDA. Its memory is the host's, and its kernels are the CPU's.
//
// Everything above the kernels is torch's own: autocast's lists for CUDA, autograd, vmap, and the branches that
// composite operators take for a CUDA tensor. This file adds what the kernels would: it refuses tensors of two devices,
// notices where the host would wait, and keeps a generator and a count of bytes. pretend_cuda.py calls the C functions.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

using namespace c10;
using at::Tensor;

// `State` in pretend_cuda.py has the same fields.
struct State {
  int64_t waits, bytes;
  int64_t sync_debug_mode;  // 0 allows a wait, 1 warns and 2 raises.
  int64_t is_capturing, is_spoilt;
  GeneratorImpl* generator;
};

extern "C" {
State state;
}

namespace {

const Device GPU(kCUDA, 0);

// Waiting

void refuse_in_capture(const std::string& what) {
  state.is_spoilt |= state.is_capturing;
  TORCH_CHECK(!state.is_capturing, "CUDA error: operation not permitted when stream is capturing (", what, ")");
}

void wait_for_device(const std::string& what) {
  refuse_in_capture(what);
  state.waits++;
  TORCH_CHECK(state.sync_debug_mode != 2, "called a synchronizing CUDA operation (", what, ")");
  if (state.sync_debug_mode == 1) TORCH_WARN("called a synchronizing CUDA operation (", what, ")");
}

// Memory

// Labels the host's memory as the device's, and counts it for as long as it lives.
DataPtr on_device(const Storage& host) {
  state.bytes += host.nbytes();
  auto release = [](void* owner) {
    state.bytes -= static_cast<Storage*>(owner)->nbytes();
    delete static_cast<Storage*>(owner);
  };
  return {host.mutable_data(), new Storage(host), release, GPU};
}

struct Memory : Allocator {
  DataPtr allocate(size_t bytes) override { return on_device(Storage({}, bytes, GetCPUAllocator())); }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
} memory;

Tensor laid_out_like(const Tensor& tensor, Storage storage, DispatchKey key) {
  auto made = at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(key), tensor.dtype());
  made.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return made;
}

// For one operator: CPU tensors on the same memory as its CUDA tensors, and the way back.
class Twins {
 public:
  Tensor to_host(const Tensor& tensor) {
    for (auto& [device, host] : tensors_)
      if (device.is_same(tensor)) return host;
    tensors_.emplace_back(tensor, laid_out_like(tensor, to_host(tensor.storage()), DispatchKey::CPU));
    return tensors_.back().second;
  }

  Tensor to_device(const Tensor& tensor) {
    for (auto& [device, host] : tensors_)
      if (host.is_same(tensor)) return device;
    return laid_out_like(tensor, to_device(tensor.storage()), DispatchKey::CUDA);
  }

  // A kernel may resize what it writes to.
  void follow_resizes() {
    for (auto& [device, host] : storages_) {
      if (device.data() == host.data()) continue;
      device.set_data_ptr_noswap(on_device(host));
      device.set_nbytes(host.nbytes());
    }
    for (auto& [device, host] : tensors_)
      if (device.sizes() != host.sizes() || device.strides() != host.strides())
        device.unsafeGetTensorImpl()->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
  }

 private:
  Storage to_host(const Storage& storage) {
    for (auto& [device, host] : storages_)
      if (device.is_alias_of(storage)) return host;
    DataPtr borrowed(storage.mutable_data(), Device(kCPU));
    storages_.emplace_back(storage, Storage({}, storage.nbytes(), std::move(borrowed), GetCPUAllocator(), true));
    return storages_.back().second;
  }

  Storage to_device(const Storage& storage) {
    for (auto& [device, host] : storages_)
      if (host.is_alias_of(storage)) return device;
    storages_.emplace_back(Storage({}, storage.nbytes(), on_device(storage), &memory, true), storage);
    return storages_.back().first;
  }

  std::vector<std::pair<Tensor, Tensor>> tensors_;
  std::vector<std::pair<Storage, Storage>> storages_;
};

// Operators

// Of an argument or a result, which may be a list.
void map_tensors(IValue& value, function_ref<Tensor(const Tensor&)> function) {
  if (value.isTensor() && value.toTensor().defined()) {
    value = function(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    impl::GenericList mapped(value.toList().elementType());
    for (IValue each : value.toListRef()) {
      map_tensors(each, function);
      mapped.push_back(std::move(each));
    }
    value = std::move(mapped);
  }
}

bool has_mask(const IValue& indices) {
  for (const IValue& index : indices.toListRef())
    if (index.isTensor() && index.toTensor().defined() && index.toTensor().scalar_type() == kBool) return true;
  return false;
}

// Raises or waits where the CUDA kernel would.
void follow_cudas_rules(const OperatorHandle& op, ArrayRef<IValue> arguments, bool has_host_array,
                       bool has_host_scalar) {
  const std::string& name = op.schema().name();
  if (name == "aten::copy_") {
    if (!has_host_array && !has_host_scalar) return;
    bool is_non_blocking = arguments[2].toBool();
    is_non_blocking ? refuse_in_capture("a copy between the host and the device") : wait_for_device(name);
  } else if (name == "aten::index" || name == "aten::_index_put_impl_") {
    TORCH_CHECK(arguments[0].toTensor().is_cuda(), "indices should be on the same device as the indexed tensor (cpu)");
    // The host's indices and values are copied, and a mask's entries counted. `x[mask] = 0` is a masked_fill_.
    bool is_fill = has_host_scalar && !has_host_array && has_mask(arguments[1]) && name != "aten::index";
    if (!is_fill && (has_host_array || has_host_scalar || has_mask(arguments[1]))) wait_for_device(name);
  } else {
    TORCH_CHECK(!has_host_array, "Expected all tensors to be on the same device, but found cuda:0 and cpu in ", name);
    if (op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape)) wait_for_device(name);
  }
}

// While it lives, the CPU's kernels draw from the device's generator. Not all of them take one as an argument.
struct DeviceDraws {
  DeviceDraws() { swap(); }
  ~DeviceDraws() { swap(); }

  static void swap() {
    GeneratorImpl* host = at::detail::getDefaultCPUGenerator().unsafeGetGeneratorImpl();
    auto hosts = host->get_state();
    host->set_state(*state.generator->get_state());
    state.generator->set_state(*hosts);
  }
};

// Only CUDA's softmax reads float16 and writes float32. Autograd casts the gradient back by itself.
void widen_softmax(const std::string& name, IValue* arguments) {
  if ((name == "aten::_softmax" || name == "aten::_log_softmax") && arguments[2].toBool()) {
    arguments[0] = arguments[0].toTensor().to(kFloat);
    arguments[2] = false;
  } else if (name == "aten::_softmax_backward_data" || name == "aten::_log_softmax_backward_data") {
    arguments[3] = arguments[0].toTensor().scalar_type();
  }
}

void run_on_cpu(const OperatorHandle& op, Stack* stack) {
  const size_t first = stack->size() - op.schema().arguments().size();
  const Stack given(stack->begin() + first, stack->end());
  Twins twins;
  std::vector<Tensor> hosts;
  bool has_host_array = false, has_host_scalar = false;
  for (size_t i = first; i < stack->size(); i++) {
    IValue& argument = (*stack)[i];
    TORCH_CHECK(!argument.isGenerator(), "Expected a 'cuda' device type for generator but found 'cpu'");
    if (argument.isDevice()) argument = Device(kCPU);
    map_tensors(argument, [&](const Tensor& tensor) {
      if (tensor.is_cuda()) return twins.to_host(tensor);
      (tensor.dim() ? has_host_array : has_host_scalar) = true;
      return hosts.emplace_back(tensor);
    });
  }
  follow_cudas_rules(op, given, has_host_array, has_host_scalar);
  {
    // A kernel's own calls are no business of autograd's, autocast's or a dispatch mode's.
    impl::ExcludeDispatchKeyGuard below(
        autograd_dispatch_keyset_with_ADInplaceOrView | autocast_dispatch_keyset | python_ks);
    widen_softmax(op.schema().name(), stack->data() + first);
    std::optional<DeviceDraws> draws;
    if (op.hasTag(at::Tag::nondeterministic_seeded)) draws.emplace();
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  }
  twins.follow_resizes();
  for (size_t i = first; i < stack->size(); i++)
    map_tensors((*stack)[i], [&](const Tensor& tensor) {
      for (const Tensor& host : hosts)
        if (host.is_same(tensor)) return host;  // The target of a copy to the host.
      return twins.to_device(tensor);
    });
}

Tensor empty(IntArrayRef sizes, std::optional<ScalarType> dtype, std::optional<Layout>, std::optional<Device>,
             std::optional<bool>, std::optional<MemoryFormat> format) {
  return at::detail::empty_generic(sizes, &memory, DispatchKeySet(DispatchKey::CUDA), dtype_or_default(dtype), format);
}

Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, std::optional<ScalarType> dtype, std::optional<Layout>,
                     std::optional<Device>, std::optional<bool>) {
  return at::detail::empty_strided_generic(
      sizes, strides, &memory, DispatchKeySet(DispatchKey::CUDA), dtype_or_default(dtype));
}

// These CPU kernels touch no values, and serve a CUDA tensor as they are.
void run_as_it_is(const OperatorHandle& op, Stack* stack) {
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
}

// What torch asks of a build with CUDA

struct OneDevice : impl::NoOpDeviceGuardImpl<kCUDA> {
  Device getDevice() const override { return GPU; }
  Device exchangeDevice(Device) const override { return GPU; }
  Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, GPU); }
  Stream getDefaultStream(Device) const override { return getStream(GPU); }
  Stream exchangeStream(Stream) const noexcept override { return getStream(GPU); }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
};

impl::DeviceGuardImplRegistrar one_device(kCUDA, new OneDevice());

}  // namespace

namespace at {

// torch looks this up once, by its name. So the library must be loaded before torch is imported.
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  int getNumGPUs() const override { return 1; }
  Allocator* getPinnedMemoryAllocator() const override { return GetCPUAllocator(); }
  Allocator* getCUDADeviceAllocator() const override { return &memory; }
};

REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at

// Gives each operator that has a CPU kernel one for CUDA.
extern "C" void register_kernels() {
  SetAllocator(kCUDA, &memory);
  auto& aten = *new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  aten.impl("empty.memory_format", empty);
  aten.impl("empty_strided", empty_strided);
  for (auto name : {"as_strided", "view", "_reshape_alias", "unfold", "is_set_to", "set_.source_Storage",
                    "set_.source_Tensor", "set_.source_Storage_storage_offset"})
    aten.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_as_it_is>());
  // These have one kernel for all devices, which would go on to code that this build lacks.
  for (auto name : {"copy_", "convolution", "convolution_backward"})
    aten.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
  for (const OperatorName& name : Dispatcher::singleton().getAllOpNames()) {
    auto op = Dispatcher::singleton().findSchema(name);
    if (op && name.getNamespace() == "aten" && op->hasKernelForDispatchKey(DispatchKey::CPU) &&
        !op->hasKernelForDispatchKey(DispatchKey::CUDA))
      aten.impl(toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
  }
}
