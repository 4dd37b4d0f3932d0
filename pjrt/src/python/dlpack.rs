//! Lends a buffer to another library as a DLPack capsule. JAX's own export refuses platforms that it does not know.
//!
//! Python has no way to name the `PJRT_Buffer` of an array. So the package calls [`hlofuse_dlpack_begin`], asks the array
//! for its address, which reaches [`offer`] on the same thread, and takes the tensor from [`hlofuse_dlpack_end`].

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::{Arc, LazyLock};
use std::{mem, ptr};

use hlofuse_stream_executor as runtime;
use hlofuse_stream_executor::program::ElementType;
use libloading::os::unix::Library;
use serde_json::json;

use super::reply;
use crate::array::ArrayType;
use crate::background::{RELEASES, is_exiting};
use crate::buffer::Buffer;
use crate::error::{Error, Result, catching};

/// A consumer renames the capsule when it takes the tensor.
const CAPSULE_NAME: &CStr = c"dltensor";
const DEVICE_CPU: i32 = 1;
const DEVICE_CUDA: i32 = 2;

enum Export {
    Idle,
    Wanted,
    Offered(Result<Buffer>),
}

thread_local! {
    static EXPORT: RefCell<Export> = const { RefCell::new(Export::Idle) };
}

/// `DLManagedTensor`, and after it what the tensor keeps alive.
#[repr(C)]
struct Tensor {
    data: u64,
    device_type: i32,
    device_id: i32,
    ndim: i32,
    type_code: u8,
    type_bits: u8,
    type_lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
    manager_ctx: *mut c_void,
    deleter: extern "C" fn(Box<Tensor>),
    lent: Lent,
}

struct Lent {
    contents: runtime::Buffer,
    device: runtime::Device,
    _array: Arc<ArrayType>,
    _strides: Vec<i64>,
}

pub fn offer(buffer: &Buffer) {
    EXPORT.with_borrow_mut(|export| {
        if let Export::Wanted = export {
            let share = |contents| Buffer::new(buffer.array.clone(), buffer.device.clone(), contents);
            *export = Export::Offered(buffer.contents().map(share));
        }
    });
}

#[unsafe(no_mangle)]
extern "C" fn hlofuse_dlpack_begin() {
    EXPORT.set(Export::Wanted);
}

/// Waits for the offered buffer's contents, so that any stream may read them. Gives the addresses that `PyCapsule_New`
/// takes, or null if nothing was offered.
#[unsafe(no_mangle)]
extern "C" fn hlofuse_dlpack_end() -> *mut c_char {
    reply(|| {
        let Export::Offered(buffer) = EXPORT.replace(Export::Idle) else { return Ok(json!(null)) };
        let buffer = buffer?;
        buffer.ready().wait()?;
        let tensor = Box::into_raw(Box::new(Tensor::of(buffer)?));
        Ok(json!([tensor as usize, CAPSULE_NAME.as_ptr() as usize, destroy_capsule as *const () as usize]))
    })
}

impl Tensor {
    fn of(buffer: Buffer) -> Result<Self> {
        let contents = buffer.contents()?;
        let Buffer { array, device, .. } = buffer;
        let device = device.local()?.runtime.clone();
        let ordinal = device.ordinal();
        let type_code =
            type_code(array.element).ok_or_else(|| Error::unimplemented(format!("DLPack cannot hold {array}")))?;
        let element_bytes = array.element.host_bytes() as i64;
        let strides: Vec<_> = array.row_major_strides().iter().map(|bytes| bytes / element_bytes).collect();
        Ok(Self {
            data: contents.address(),
            device_type: if ordinal.is_some() { DEVICE_CUDA } else { DEVICE_CPU },
            device_id: ordinal.unwrap_or(0) as i32,
            ndim: array.dims.len() as i32,
            type_code,
            type_bits: array.element.bits() as u8,
            type_lanes: 1,
            shape: array.dims.as_ptr(),
            strides: strides.as_ptr(),
            byte_offset: 0,
            manager_ctx: ptr::null_mut(),
            deleter: give_back,
            lent: Lent { contents, device, _array: array, _strides: strides },
        })
    }
}

/// `DLDataTypeCode`.
fn type_code(element: ElementType) -> Option<u8> {
    use ElementType::*;
    Some(match element {
        S8 | S16 | S32 | S64 => 0,
        U8 | U16 | U32 | U64 => 1,
        F16 | F32 | F64 => 2,
        Bf16 => 4,
        C64 | C128 => 5,
        Pred => 6,
        F8E3M4 => 7,
        F8E4M3 => 8,
        F8E4M3B11Fnuz => 9,
        F8E4M3Fn => 10,
        F8E4M3Fnuz => 11,
        F8E5M2 => 12,
        F8E5M2Fnuz => 13,
        F8E8M0Fnu => 14,
        _ => return None,
    })
}

/// The borrower may still have kernels queued that read the memory, on streams that we do not know. So the pool gets it
/// back only when all that is queued on the GPU has ended.
extern "C" fn give_back(tensor: Box<Tensor>) {
    let Lent { contents, device, .. } = tensor.lent;
    let queued = catching(|| {
        RELEASES.push(move || drop_after(|| device.synchronize(), contents));
        Ok(())
    });
    queued.unwrap_or_else(|bug| tracing::error!("{bug}"));
}

/// Drops `memory` once `wait` has succeeded. If the GPU has failed or the process is ending, it is never used again.
fn drop_after<T>(mut wait: impl FnMut() -> Result<(), runtime::Error>, memory: T) {
    loop {
        match wait() {
            Ok(()) => return drop(memory),
            Err(runtime::Error::Capturing) if !is_exiting() => {}
            Err(error) => {
                tracing::warn!("{error}");
                return mem::forget(memory);
            }
        }
    }
}

/// Two functions of the interpreter that has loaded us.
struct Capsules {
    is_valid: unsafe extern "C" fn(*mut c_void, *const c_char) -> c_int,
    get_pointer: unsafe extern "C" fn(*mut c_void, *const c_char) -> Option<Box<Tensor>>,
}

static CAPSULES: LazyLock<Option<Capsules>> = LazyLock::new(|| {
    let process = Library::this();
    // SAFETY: these are their signatures in Python's stable ABI, and the interpreter outlives us.
    unsafe {
        Some(Capsules {
            is_valid: *process.get(b"PyCapsule_IsValid").ok()?,
            get_pointer: *process.get(b"PyCapsule_GetPointer").ok()?,
        })
    }
});

/// Frees the tensor of a capsule that nobody took. It runs while exceptions are in flight, so it cannot be Python code.
unsafe extern "C" fn destroy_capsule(capsule: *mut c_void) {
    let Some(capsules) = &*CAPSULES else { return };
    // SAFETY: Python passes the capsule, and holds the interpreter lock. Under this name it still owns our tensor.
    unsafe {
        if (capsules.is_valid)(capsule, CAPSULE_NAME.as_ptr()) != 0
            && let Some(tensor) = (capsules.get_pointer)(capsule, CAPSULE_NAME.as_ptr())
        {
            give_back(tensor);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lent_memory_is_kept_until_a_wait_succeeds() {
        let broken = runtime::Error::System { action: "wait".into(), cause: "a fault".into() };
        for (last, holders) in [(Ok(()), 1), (Err(broken), 2)] {
            let memory = Arc::new(());
            let mut outcomes = [Err(runtime::Error::Capturing), Err(runtime::Error::Capturing), last].into_iter();
            let wait = || {
                assert_eq!(Arc::strong_count(&memory), 2);
                outcomes.next().unwrap()
            };
            drop_after(wait, memory.clone());
            assert_eq!((outcomes.len(), Arc::strong_count(&memory)), (0, holders));
        }
    }
}
