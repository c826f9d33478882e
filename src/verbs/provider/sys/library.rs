//! Loading libibverbs.

use std::ffi::{CStr, c_int, c_uint, c_void};
use std::mem::transmute;
use std::sync::OnceLock;

use super::bindings::*;
use crate::verbs::diagnosis;
use crate::{Error, ErrorKind, Result};

const LOAD: &str = "load libibverbs";
const SONAME: &CStr = c"libibverbs.so.1";

macro_rules! functions {
    (
        required { $(fn $name:ident($($argument:ty),*) $(-> $output:ty)?;)* }
        optional { $(fn $newer:ident($($newer_argument:ty),*) -> $newer_output:ty;)* }
    ) => {
        /// The functions that we call by name. Posting and polling go through `ibv_context.ops`.
        #[derive(Debug)]
        pub struct Library {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $output)?,)*
            $(pub $newer: Option<unsafe extern "C" fn($($newer_argument),*) -> $newer_output>,)*
        }

        impl Library {
            /// Gives the name of the first required function that is missing.
            #[expect(clippy::missing_transmute_annotations, reason = "each field states its type")]
            fn resolve(find: impl Fn(&str) -> Option<*mut c_void>) -> Result<Self, &'static str> {
                // SAFETY: each symbol is the function that verbs.h declares with this signature.
                unsafe {
                    Ok(Self {
                        $($name: transmute(find(concat!(stringify!($name), "\0")).ok_or(stringify!($name))?),)*
                        $($newer: find(concat!(stringify!($newer), "\0")).map(|found| transmute(found)),)*
                    })
                }
            }
        }
    };
}

functions! {
    required {
        fn ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
        fn ibv_free_device_list(*mut *mut ibv_device);
        fn ibv_get_device_guid(*mut ibv_device) -> u64;
        fn ibv_open_device(*mut ibv_device) -> *mut ibv_context;
        fn ibv_close_device(*mut ibv_context) -> c_int;
        fn ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
        // The exported function fills only the fields that the first release had, so it never
        // writes past our struct, however much `ibv_port_attr` grows.
        fn ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
        fn ibv_query_gid(*mut ibv_context, u8, c_int, *mut ibv_gid) -> c_int;
        fn ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
        fn ibv_ack_async_event(*mut ibv_async_event);
        fn ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
        fn ibv_dealloc_pd(*mut ibv_pd) -> c_int;
        fn ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, c_uint) -> *mut ibv_mr;
        fn ibv_dereg_mr(*mut ibv_mr) -> c_int;
        fn ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
        fn ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
        fn ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
        fn ibv_destroy_cq(*mut ibv_cq) -> c_int;
        fn ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
        fn ibv_ack_cq_events(*mut ibv_cq, c_uint);
        fn ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
        fn ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
        fn ibv_query_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int, *mut ibv_qp_init_attr) -> c_int;
        fn ibv_destroy_qp(*mut ibv_qp) -> c_int;
        fn ibv_create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
        fn ibv_modify_srq(*mut ibv_srq, *mut ibv_srq_attr, c_int) -> c_int;
        fn ibv_destroy_srq(*mut ibv_srq) -> c_int;
        fn ibv_create_ah(*mut ibv_pd, *mut ibv_ah_attr) -> *mut ibv_ah;
        fn ibv_init_ah_from_wc(*mut ibv_context, u8, *mut ibv_wc, *mut ibv_grh, *mut ibv_ah_attr) -> c_int;
        fn ibv_destroy_ah(*mut ibv_ah) -> c_int;
        fn ibv_attach_mcast(*mut ibv_qp, *const ibv_gid, u16) -> c_int;
        fn ibv_detach_mcast(*mut ibv_qp, *const ibv_gid, u16) -> c_int;
    }
    optional {
        fn ibv_get_device_index(*mut ibv_device) -> c_int;
        fn ibv_reg_dmabuf_mr(*mut ibv_pd, u64, usize, u64, c_int, c_int) -> *mut ibv_mr;
        fn ibv_query_ece(*mut ibv_qp, *mut ibv_ece) -> c_int;
        fn ibv_set_ece(*mut ibv_qp, *mut ibv_ece) -> c_int;
    }
}

impl Library {
    /// Loads the library on first use, for good. After a failure the next call tries again.
    pub fn get() -> Result<&'static Self> {
        static LOADED: OnceLock<Library> = OnceLock::new();
        if_simulated!(host => Ok(host.library().downcast_ref().expect("it is a `Library`")));
        if let Some(library) = LOADED.get() {
            return Ok(library);
        }
        let library = Self::load(SONAME)?;
        Ok(LOADED.get_or_init(|| library))
    }

    fn load(file: &CStr) -> Result<Self> {
        let not_installed = |cause: String| Error::new(ErrorKind::NotInstalled, LOAD, cause);
        // SAFETY: the name is a C string, and the library's initialisers ask nothing of us.
        let handle = unsafe { libc::dlopen(file.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL) };
        if handle.is_null() {
            // SAFETY: after a failure, `dlerror` gives this thread a C string.
            let reason = unsafe { CStr::from_ptr(libc::dlerror()) }.to_string_lossy();
            if let Some(error) = diagnosis::descriptor_shortage(LOAD) {
                return Err(error);
            }
            return Err(not_installed(format!(
                "{reason}; install libibverbs1 and ibverbs-providers (Debian, Ubuntu) or libibverbs (Fedora, RHEL)"
            )));
        }
        Self::resolve(|name| {
            // SAFETY: the handle is never closed, and `resolve` ends each name with a NUL.
            let symbol = unsafe { libc::dlsym(handle, name.as_ptr().cast()) };
            (!symbol.is_null()).then_some(symbol)
        })
        .map_err(|name| not_installed(format!("{} has no {name}; upgrade rdma-core", file.to_string_lossy())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_library_names_the_package() {
        let error = Library::load(c"libibverbs.so.absent").unwrap_err();
        assert_eq!(error.kind(), ErrorKind::NotInstalled);
        assert!(error.to_string().contains("install libibverbs1"), "{error}");
    }

    #[test]
    fn a_missing_function_is_named() {
        let error = Library::load(c"libc.so.6").unwrap_err();
        assert!(error.to_string().contains("has no ibv_get_device_list"), "{error}");
    }
}
