//! The panics of a run. Each fails it, caught or not, unless the test has expected it.

use std::any::Any;

#[derive(Default)]
pub struct Panics {
    /// Words of their messages, and whether one has come.
    expected: Vec<(String, bool)>,
    /// The first that was not expected.
    pub stray: Option<Stray>,
}

pub struct Stray {
    pub thread: usize,
    pub message: String,
    /// Who has panicked, and where.
    pub origin: String,
}

pub fn message_of(payload: &(dyn Any + Send)) -> &str {
    let text = payload.downcast_ref::<&str>().copied();
    text.or_else(|| payload.downcast_ref::<String>().map(String::as_str)).unwrap_or("Box<dyn Any>")
}

impl Panics {
    pub fn expect(&mut self, words: &str) {
        self.expected.push((words.to_owned(), false));
    }

    /// Tells whether a panic with that message was expected, and notes that it has come.
    pub fn excuse(&mut self, message: &str) -> bool {
        let matching = self.expected.iter_mut().filter(|(words, _)| message.contains(words));
        matching.map(|(_, has_come)| *has_come = true).count() > 0
    }

    /// The words of an expected panic that has not come.
    pub fn missing(&self) -> Option<&str> {
        self.expected.iter().find(|(_, has_come)| !has_come).map(|(words, _)| words.as_str())
    }
}
