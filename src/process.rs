//! State that a forked child must not share with its parent.

use std::marker::PhantomData;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, Ordering};

static FORKS: AtomicU32 = AtomicU32::new(0);

/// The process that made an object. Unlike a process id, it is checked without a system call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Epoch(u32);

impl Epoch {
    /// The calling process.
    pub fn current() -> Self {
        // Not a `Once`: a fork in the middle of one would hang the child. Two racing threads may
        // both register, which only makes the count advance by two.
        static WATCHING: AtomicBool = AtomicBool::new(false);
        extern "C" fn count_fork() {
            FORKS.fetch_add(1, Ordering::Relaxed);
        }
        if !WATCHING.load(Ordering::Acquire) {
            // SAFETY: the handler only touches an atomic, which is allowed in a forked child.
            let failed = unsafe { libc::pthread_atfork(None, None, Some(count_fork)) };
            WATCHING.fetch_or(failed == 0, Ordering::Release);
        }
        Self(FORKS.load(Ordering::Relaxed))
    }

    /// Whether the object came through a fork. If so, its kernel resources are the parent's, and
    /// its locks may be held by threads that do not exist here.
    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 != FORKS.load(Ordering::Relaxed)
    }
}

/// A lazily built static that a forked child builds anew. Values are never freed.
#[derive(Debug)]
pub struct ProcessLocal<T> {
    current: AtomicPtr<(Epoch, T)>,
    shares: PhantomData<T>,
}

impl<T: Default + Send + Sync + 'static> ProcessLocal<T> {
    /// A static with no value yet.
    #[expect(clippy::new_without_default, reason = "only made in statics")]
    pub const fn new() -> Self {
        Self { current: AtomicPtr::new(ptr::null_mut()), shares: PhantomData }
    }

    /// This process's value.
    #[inline]
    pub fn get(&self) -> &'static T {
        if_simulated!(host => {
            let value = host.local(ptr::from_ref(self).addr(), || Box::leak(Box::new(T::default())));
            value.downcast_ref().expect("a static has one type")
        });
        loop {
            let seen = self.current.load(Ordering::Acquire);
            // SAFETY: a published pointer comes from a box that is never freed or changed.
            if let Some((epoch, value)) = unsafe { seen.as_ref() }
                && !epoch.is_inherited()
            {
                return value;
            }
            self.replace(seen);
        }
    }

    /// Publishes a new value, unless another thread has replaced `stale` first.
    #[cold]
    fn replace(&self, stale: *mut (Epoch, T)) {
        let fresh = Box::into_raw(Box::new((Epoch::current(), T::default())));
        if self.current.compare_exchange(stale, fresh, Ordering::AcqRel, Ordering::Acquire).is_err() {
            // SAFETY: the box was never published, so it is still ours alone.
            drop(unsafe { Box::from_raw(fresh) });
        }
    }
}

#[cfg(feature = "verbs")]
impl<T: Default + Send + 'static> ProcessLocal<std::sync::Mutex<T>> {
    /// Locks the real process's value, which all simulated ones share.
    pub(crate) fn lock_shared(&self) -> std::sync::MutexGuard<'static, T> {
        if_simulated!(_ => crate::simulation::outside(|| self.lock_shared()));
        crate::sync::lock(self.get())
    }
}

/// Whether the kernel lets this thread lock any amount of memory.
#[cfg(feature = "verbs")]
pub fn is_exempt_from_memlock() -> bool {
    use std::os::unix::fs::MetadataExt;
    const CAP_IPC_LOCK: u64 = 1 << 14;
    const INITIAL_USER_NAMESPACE: u64 = 0xEFFF_FFFD;
    let status = std::fs::read_to_string("/proc/thread-self/status").unwrap_or_default();
    let capabilities =
        status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok());
    // The root of a container has the capability, but `ib_umem_get` asks for it in the initial namespace.
    let is_contained =
        || std::fs::metadata("/proc/self/ns/user").is_ok_and(|it| it.ino() != INITIAL_USER_NAMESPACE);
    capabilities.unwrap_or(0) & CAP_IPC_LOCK != 0 && !is_contained()
}
