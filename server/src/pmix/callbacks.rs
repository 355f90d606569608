//! Calls the callbacks that libpmix passed to its upcalls, and lends it data until it has read that.

use super::{info::Infos, tickets::CallbackData};
use crate::sys;
use bytes::Bytes;
use std::{ffi::c_void, ptr};

/// Frees a box that was lent to libpmix.
pub unsafe extern "C" fn release<T>(boxed: *mut c_void) {
    // SAFETY: libpmix calls this once, with the pointer that it was given.
    drop(unsafe { Box::from_raw(boxed.cast::<T>()) });
}

pub fn answer_modex(
    callback: sys::pmix_modex_cbfunc_t,
    context: CallbackData,
    status: sys::pmix_status_t,
    data: Bytes,
) {
    let Some(callback) = callback else { return };
    // libpmix fails a collecting fence if it is given an empty buffer that is not null.
    let start = if data.is_empty() { ptr::null() } else { data.as_ptr().cast() };
    let length = data.len();
    // SAFETY: libpmix reads the data on its own thread, and then calls `release`.
    unsafe {
        callback(
            status,
            start,
            length,
            context.0,
            Some(release::<Bytes>),
            Box::into_raw(Box::new(data)).cast(),
        )
    }
}

pub fn answer_infos(
    callback: sys::pmix_info_cbfunc_t,
    context: CallbackData,
    status: sys::pmix_status_t,
    mut results: Infos,
) {
    let Some(callback) = callback else { return };
    let (info, count) = results.raw();
    // SAFETY: libpmix reads the array, and then calls `release`.
    unsafe {
        callback(
            status,
            info,
            count,
            context.0,
            Some(release::<Infos>),
            Box::into_raw(Box::new(results)).cast(),
        )
    }
}
