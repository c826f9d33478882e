//! What `docs/c-sockets.md` promises beyond the stock library. Each is a function in a C program.

use testkit::{Fabric, c_program, on_both, on_roce};

use crate::library::Library::Ours;

macro_rules! trials {
    ($on:ident, $program:literal: $($name:ident)*) => {
        $on!($($name),*);
        $(fn $name(fabric: Fabric) {
            let host = fabric.v4(0).ip().to_string();
            Ours.run(c_program($program).args([stringify!($name), &host])).assert_success();
        })*
    };
}

trials! { on_roce, "rsocket_misuse":
    unknown_descriptors unsupported_kinds bad_arguments wrong_states every_vector_is_used
    failed_listen_keeps_its_address client_waits_for_a_descriptor plain_close_frees_the_port
}
trials! { on_both, "rsocket_misuse": nonblocking_from_the_start hang_up_follows_the_last_byte nothing_leaks }
trials! { on_roce, "rsocket_waiting":
    shutdown_wakes_a_reader poller_follows_a_connect cancel_blocked_calls signal_blocked_calls
    signal_a_call_that_is_awake writes_are_not_interleaved sets_mix_both_kinds sets_refuse_misuse
}
trials! { on_both, "rsocket_waiting":
    close_under_blocked_calls child_leaves_the_parents_alone abrupt_exit_resets_the_stream shutdown_flushes_before_an_exit
}
