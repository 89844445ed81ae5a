// The model that is linked into this program, ready to be called.
#pragma once

#include <tvm/ffi/extra/module.h>
#include <tvm/runtime/vm/vm.h>

#include <vector>

#include "manifest.h"

namespace edgeship {

// It takes one call at a time.
class Model {
 public:
  // The arguments of the compiled `main`, on the model's device.
  using Call = std::vector<tvm::ffi::Any>;

  // Checks the CPU and the weights' digest, and prepares the parameters.
  explicit Model(Manifest manifest);

  const Manifest& manifest() const { return manifest_; }

  // These throw InputError for inputs that do not fit the signature or that trip a guard.
  NamedTensors Run(const NamedTensors& inputs);
  Call Bind(const NamedTensors& inputs) const;

  // Returns when the device is done. The outputs stay on it, in the signature's order.
  std::vector<Tensor> Invoke(const Call& call);

 private:
  void RequireHardware() const;
  void StartVirtualMachine();
  void PrepareParameters();
  tvm::ffi::Any CallFunction(const std::string& name, const Call& arguments);

  Manifest manifest_;
  DLDevice device_;
  tvm::ffi::Any vm_module_;  // owns vm_
  tvm::runtime::vm::VirtualMachine* vm_ = nullptr;
  Call parameters_;
};

}  // namespace edgeship
