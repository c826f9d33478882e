//! Macros that make tests of functions. `cargo xtask test` reads what a test needs from its path.

/// Makes the tests `name::roce` and `name::iwarp` of each `fn name(fabric: Fabric)`.
///
/// Start the list with `guest:` for tests that change devices or the network, or need root or both
/// RoCE devices. They are then named `name::guest::roce` and so on, and run only in the guest.
#[macro_export]
macro_rules! on_both {
    ($($names:tt)*) => { $crate::device_tests!([roce iwarp] $($names)*); };
}

/// Like [`on_both!`], for RoCE alone.
#[macro_export]
macro_rules! on_roce {
    ($($names:tt)*) => { $crate::device_tests!([roce] $($names)*); };
}

/// Like [`on_both!`], for iWARP alone.
#[macro_export]
macro_rules! on_iwarp {
    ($($names:tt)*) => { $crate::device_tests!([iwarp] $($names)*); };
}

/// Makes the test `name::guest` of each `fn name()`, to run only in the guest.
#[macro_export]
macro_rules! in_guest {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            #[test]
            #[ignore = "needs an RDMA device"]
            fn guest() -> impl ::std::process::Termination {
                $crate::require_guest();
                super::$name()
            }
        }
    )+};
}

#[doc(hidden)]
#[macro_export]
macro_rules! device_tests {
    ($transports:tt guest: $($name:ident),+ $(,)?) => {$(
        mod $name {
            mod guest {
                $crate::device_tests!(@each $transports |fabric| {
                    $crate::require_guest();
                    super::super::$name(fabric)
                });
            }
        }
    )+};
    ($transports:tt $($name:ident),+ $(,)?) => {$(
        mod $name {
            $crate::device_tests!(@each $transports super::$name);
        }
    )+};
    (@each [$($transport:ident)+] $body:expr) => {$(
        #[test]
        #[ignore = "needs an RDMA device"]
        fn $transport() -> impl ::std::process::Termination {
            let body = $body;
            body($crate::Fabric::$transport())
        }
    )+};
}
