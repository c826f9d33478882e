//! Finding, in a thread's stack, the call that its program waits in.

use std::backtrace::Backtrace;
use std::path;

/// Without debugging information a frame has only a name. With little of it, an inlined one's has no crate.
const LIBRARY_CRATES: [&str; 9] =
    ["alloc", "core", "futures_util", "mio", "nix", "std", "tokio", "ucma", "ucma_sim"];
const LIBRARY_FOLDERS: [&str; 4] = ["/rustc/", "/rustlib/src/", "/registry/src/", "/git/checkouts/"];
const THREAD_START: &str = "__rust_begin_short_backtrace";
/// What lies between that and a thread's function.
const PLUMBING: [&str; 4] = ["{closure", "call_once", "catch_unwind", "do_call"];

struct Frame<'a> {
    name: &'a str,
    /// Its file, line and column.
    place: Option<&'a str>,
}

impl Frame<'_> {
    /// Its name without the type arguments at the end, which can fill many lines.
    fn function(&self) -> &str {
        let bare = self.name.split('<').next().filter(|bare| !bare.is_empty() && self.name.ends_with('>'));
        bare.unwrap_or(self.name)
    }

    fn is_the_programs(&self) -> bool {
        let krate = self.function().trim_start_matches(['<', '&']).split_once("::").map(|(krate, _)| krate);
        if krate.is_some_and(|krate| LIBRARY_CRATES.contains(&krate)) {
            return false;
        }
        // The functions of C are in no crate.
        let Some(place) = self.place else { return krate.is_some() };
        let place = path::absolute(place).unwrap_or_default();
        let place = place.to_string_lossy();
        let checkout = env!("CARGO_MANIFEST_DIR").trim_end_matches("crates/sim");
        let is_ours = place.strip_prefix(checkout).is_some_and(|rest| rest.contains("src/"));
        place.contains(".rs:") && !is_ours && !LIBRARY_FOLDERS.iter().any(|folder| place.contains(folder))
    }
}

/// The standard library gives a backtrace's frames only as text: a numbered name, and perhaps a line with a place.
fn frames(text: &str) -> Vec<Frame<'_>> {
    let mut frames: Vec<Frame<'_>> = Vec::new();
    for line in text.lines().map(str::trim) {
        match (line.strip_prefix("at "), frames.last_mut()) {
            (Some(place), Some(frame)) => frame.place = Some(place),
            _ => frames.extend(line.split_once(": ").map(|(_, name)| Frame { name, place: None })),
        }
    }
    frames
}

/// The last call from the program into a library, and where it was made.
pub fn last_call(backtrace: &Backtrace) -> Option<String> {
    let text = backtrace.to_string();
    let frames = frames(&text);
    if let Some([callee, caller]) = frames.windows(2).find(|pair| pair[1].is_the_programs()) {
        return Some(format!(
            "in {}, called from {}",
            callee.function(),
            caller.place.unwrap_or(caller.name)
        ));
    }
    // The thread is a library's own, or the program's frames were optimised away.
    let calls = frames.iter().map(Frame::function).take_while(|name| !name.contains(THREAD_START));
    let outermost = calls.filter(|name| !PLUMBING.iter().any(|word| name.contains(word))).last()?;
    Some(format!("in {outermost}"))
}
