//! The fuzzer's driver, on random input. The library is linked in, and needs no device.

mod driver;

#[test]
fn random_calls_leave_nothing_behind() {
    let (mut rng, mut seen) = (testkit::rng(), driver::Seen::default());
    for _ in 0..1500 {
        let mut data = vec![0; rng.usize(..2000)];
        rng.fill(&mut data);
        seen.iter_mut().zip(driver::c_calls(&data)).for_each(|(total, count)| *total += count);
    }
    // From ADDR_RESOLVED to MULTICAST_JOIN, except the two that the model has no cause for here.
    let missed: Vec<_> = (0..=12).filter(|&kind| seen[kind] == 0 && ![1, 3].contains(&kind)).collect();
    assert_eq!(missed, [], "the driver reached only {seen:?}");
}
