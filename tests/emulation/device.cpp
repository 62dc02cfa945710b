// Has torch's C++ believe in one CUDA device, as far as fake tensors and autograd ask about it.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <utility>

namespace {

using c10::Device, c10::DeviceIndex, c10::Stream;

struct Guard : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  Device getDevice() const override { return {c10::kCUDA, 0}; }
  Device exchangeDevice(Device) const override { return getDevice(); }
  Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, getDevice()); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
};

struct Hooks : at::CUDAHooksInterface {
  bool isBuilt() const override { return true; }
  void init() const override {}
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
};

}  // namespace

// Exchanges these for torch's own. A second call changes them back.
extern "C" void exchange() {
  static const c10::impl::DeviceGuardImplInterface* guard = new Guard;
  guard = c10::impl::device_guard_impl_registry[size_t(c10::kCUDA)].exchange(guard);

  // Torch has no way to replace its hooks. They hold no data, so their table of methods will do.
  static Hooks* hooks = new Hooks;
  std::swap(*(void**)hooks, *(void**)&at::detail::getCUDAHooks());
}
