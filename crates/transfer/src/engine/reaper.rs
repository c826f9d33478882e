//! Dropping things outside the engine's lock.

use std::sync::mpsc;

use ucma::Result;

use crate::signal::spawn;

/// A thread that drops what it is given, and ends with this. The default has none, and drops at once.
#[derive(Default)]
pub struct Reaper(Option<mpsc::Sender<Box<dyn Send>>>);

impl Reaper {
    pub fn start() -> Result<Self> {
        let (sender, garbage) = mpsc::channel();
        spawn("ucma-reaper", move || garbage.into_iter().for_each(drop))?;
        Ok(Self(Some(sender)))
    }

    pub fn take(&self, garbage: Box<dyn Send>) {
        let _ = self.0.as_ref().map(|sender| sender.send(garbage));
    }
}
