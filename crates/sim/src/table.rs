//! Reading a table of words at compile time.

/// The lines of a text, but for those that are empty or begin with `#`.
#[derive(Clone, Copy)]
pub struct Rows(pub &'static str);

/// What is left of a line.
#[derive(Clone, Copy)]
pub struct Row(&'static str);

/// Takes what comes before the next `separator`, after any that `text` begins with.
const fn take(text: &mut &'static str, separator: u8) -> &'static str {
    while !text.is_empty() && text.as_bytes()[0] == separator {
        *text = text.split_at(1).1;
    }
    let mut len = 0;
    while len < text.len() && text.as_bytes()[len] != separator {
        len += 1;
    }
    let (taken, rest) = text.split_at(len);
    *text = rest;
    taken
}

impl Rows {
    pub const fn next(&mut self) -> Option<Row> {
        loop {
            let line = take(&mut self.0, b'\n');
            match line.as_bytes() {
                [] => return None,
                [b'#', ..] => {}
                _ => return Some(Row(line)),
            }
        }
    }

    pub const fn count(mut self) -> usize {
        let mut count = 0;
        while self.next().is_some() {
            count += 1;
        }
        count
    }
}

impl Row {
    pub const fn word(&mut self) -> &'static str {
        take(&mut self.0, b' ')
    }

    /// The next word as a number, or `default` in place of 0.
    pub const fn number_or(&mut self, default: u32) -> u32 {
        match u32::from_str_radix(self.word(), 10) {
            Ok(0) => default,
            Ok(number) => number,
            Err(_) => panic!("the table lacks a number"),
        }
    }

    /// Whether any of the words that are left is `wanted`.
    pub const fn has(mut self, wanted: &str) -> bool {
        while !self.0.is_empty() {
            let (word, wanted, mut at) = (self.word().as_bytes(), wanted.as_bytes(), 0);
            while word.len() == wanted.len() && at < word.len() && word[at] == wanted[at] {
                at += 1;
            }
            if at == wanted.len() {
                return true;
            }
        }
        false
    }
}
