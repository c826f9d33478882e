//! Transfers on the simulated fabric, whose clock makes deadlines exact.

#[path = "../common/mod.rs"]
mod common;
mod faults;
mod seeded;
mod sessions;
mod support;

macro_rules! simulate {
    ($($case:ident),+) => {$(
        #[test]
        fn $case() {
            support::on_both(|fabric| common::cases::$case(support::Rig::new(fabric, 2).connect()));
        }
    )+};
}
with_cases!(simulate);
