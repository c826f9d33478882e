//! Keeping a fork out of libibverbs.

/// Makes `fork` wait for `call`, in which libibverbs holds a lock that a child would need. `ibv_get_device_list` and
/// `ibv_get_device_guid` both take its `dev_list_lock`.
pub fn without_forks<T>(call: impl FnOnce() -> T) -> T {
    static mut GATE: libc::pthread_mutex_t = libc::PTHREAD_MUTEX_INITIALIZER;
    static mut ONCE: libc::pthread_once_t = libc::PTHREAD_ONCE_INIT;
    extern "C" fn close_gate() {
        // SAFETY: the mutex is initialised, and only these two functions touch it.
        unsafe { libc::pthread_mutex_lock(&raw mut GATE) };
    }
    extern "C" fn open_gate() {
        // SAFETY: as above; this thread, or its copy in a child, has closed the gate.
        unsafe { libc::pthread_mutex_unlock(&raw mut GATE) };
    }
    extern "C" fn register() {
        // SAFETY: the library is never unloaded.
        unsafe { libc::pthread_atfork(Some(close_gate), Some(open_gate), Some(open_gate)) };
    }
    // A simulated thread may be suspended in `call`.
    if_simulated!(_ => call());
    // SAFETY: only this call touches the control. Unlike a `Once`, it survives a fork.
    unsafe { libc::pthread_once(&raw mut ONCE, register) };
    close_gate();
    let outcome = call();
    open_gate();
    outcome
}
