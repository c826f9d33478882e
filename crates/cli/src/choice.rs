//! A word from a list, as people type it.

use std::ffi::OsStr;

use clap::builder::{EnumValueParser, PossibleValue, TypedValueParser};
use clap::{Arg, Command, ValueEnum};

/// Parses one of the values of `T`, whatever its letter case and the space around it.
#[derive(Clone)]
pub struct Choice<T: ValueEnum + Send + Sync + 'static>(EnumValueParser<T>);

pub fn of<T: ValueEnum + Send + Sync + 'static>() -> Choice<T> {
    Choice(EnumValueParser::new())
}

impl<T: ValueEnum + Send + Sync + 'static> TypedValueParser for Choice<T> {
    type Value = T;

    fn parse_ref(&self, command: &Command, arg: Option<&Arg>, typed: &OsStr) -> Result<T, clap::Error> {
        let word = typed.to_string_lossy().trim().to_lowercase();
        self.0.parse_ref(command, arg, word.as_ref())
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        self.0.possible_values()
    }
}
