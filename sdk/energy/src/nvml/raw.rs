//! Two direct calls into NVML, for what nvml-wrapper lacks or gets wrong.

#![allow(unsafe_code, reason = "these are calls into the C library")]

use nvml_wrapper::Device;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper::sys_exports::field_id::NVML_FI_DEV_POWER_INSTANT;
use nvml_wrapper_sys::bindings::{NVML_POWER_SCOPE_MODULE, nvmlFieldValue_t};

/// Far more than the number of clock settings of any GPU.
const MAX_CLOCKS: u32 = 4096;

/// Whether the GPU shares a module with a CPU, as in a GH200. Only such a GPU reports power for the
/// module scope, and nvml-wrapper can only query the GPU scope.
pub(crate) fn is_on_a_module(device: &Device<'_>) -> bool {
    let Ok(get) = &device.nvml().lib().nvmlDeviceGetFieldValues else {
        return false;
    };
    // SAFETY: it is a C struct of numbers, for which zero is valid.
    let mut field: nvmlFieldValue_t = unsafe { std::mem::zeroed() };
    (field.fieldId, field.scopeId) = (NVML_FI_DEV_POWER_INSTANT, NVML_POWER_SCOPE_MODULE);
    // SAFETY: the handle is live, and the pointer is to the one field that the count promises.
    let status = unsafe { get(device.handle(), 1, &raw mut field) };
    nvml_try(status).and(nvml_try(field.nvmlReturn)).is_ok()
}

/// The graphics clocks that the GPU supports at a memory clock. nvml-wrapper's version has room for
/// only 128, and treats the error for a longer list as success.
pub(crate) fn graphics_clocks_mhz(
    device: &Device<'_>,
    memory_mhz: u32,
) -> Result<Vec<u32>, NvmlError> {
    let library = device.nvml().lib();
    let get = nvml_sym(library.nvmlDeviceGetSupportedGraphicsClocks.as_ref())?;
    let (mut clocks, mut count) = (vec![0; MAX_CLOCKS as usize], MAX_CLOCKS);
    // SAFETY: the handle is live, and the list has room for `count` clocks.
    nvml_try(unsafe {
        get(
            device.handle(),
            memory_mhz,
            &raw mut count,
            clocks.as_mut_ptr(),
        )
    })?;
    clocks.truncate(count as usize);
    Ok(clocks)
}
