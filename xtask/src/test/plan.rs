//! A list of tests in a folder, which any number of threads and guests work through together.
//!
//! A worker claims a test by creating the file with its number, and writes the verdict there. So a test
//! that takes its kernel down leaves an empty file, and the host can name it.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};

/// One test function.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Test {
    pub binary: PathBuf,
    pub package_dir: PathBuf,
    /// Cargo's name for the binary, such as `net`.
    pub target: String,
    pub name: String,
}

impl Test {
    /// Whether `part` is one of the modules in the test's path, or its own name.
    pub fn is_in(&self, part: &str) -> bool {
        self.name.split("::").any(|found| found == part)
    }

    /// Its name, behind that of its binary.
    pub fn path(&self) -> String {
        format!("{}::{}", self.target, self.name)
    }
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Verdict {
    pub passed: bool,
    pub seconds: f64,
}

#[derive(Debug)]
pub struct Plan {
    folder: PathBuf,
    pub tests: Vec<Test>,
}

impl Plan {
    pub fn create(folder: &Path, tests: Vec<Test>) -> Result<Self> {
        fs::write(folder.join("plan"), serde_json::to_string(&tests)?)?;
        Ok(Self { folder: folder.into(), tests })
    }

    pub fn open(folder: &Path) -> Result<Self> {
        let tests = serde_json::from_slice(&fs::read(folder.join("plan"))?)?;
        Ok(Self { folder: folder.into(), tests })
    }

    /// Runs tests that nobody has claimed, until none is left or one fails.
    pub fn work(&self, run: impl Fn(&Test) -> Verdict) -> Result<()> {
        for (index, test) in self.tests.iter().enumerate() {
            let mut claim = match File::create_new(self.claim(index)) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => continue,
                claim => claim?,
            };
            let verdict = run(test);
            claim.write_all(&serde_json::to_vec(&verdict)?)?;
            if !verdict.passed {
                break;
            }
        }
        Ok(())
    }

    pub fn unclaimed(&self) -> usize {
        (0..self.tests.len()).filter(|&index| !self.claim(index).exists()).count()
    }

    /// A test without a verdict has failed.
    pub fn verdicts(&self) -> impl Iterator<Item = (&Test, Verdict)> {
        self.tests.iter().enumerate().map(|(index, test)| {
            let written = fs::read(self.claim(index)).unwrap_or_default();
            (test, serde_json::from_slice(&written).unwrap_or_default())
        })
    }

    fn claim(&self, index: usize) -> PathBuf {
        self.folder.join(index.to_string())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};
    use std::thread;

    use super::*;
    use crate::paths::Scratch;

    fn plan(folder: &Scratch, count: usize) -> Plan {
        let test = |number: usize| Test { name: number.to_string(), ..Test::default() };
        Plan::create(folder.path(), (0..count).map(test).collect()).unwrap()
    }

    #[test]
    fn workers_run_each_test_once() {
        let folder = Scratch::new().unwrap();
        let plan = plan(&folder, 200);
        let runs = AtomicUsize::new(0);
        let run = |_: &Test| {
            runs.fetch_add(1, Ordering::Relaxed);
            Verdict { passed: true, seconds: 0.0 }
        };
        thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| Plan::open(folder.path()).unwrap().work(run).unwrap());
            }
        });
        assert_eq!(runs.into_inner(), 200);
        assert!(plan.verdicts().all(|(_, verdict)| verdict.passed));
    }

    #[test]
    fn a_failure_stops_its_worker_and_an_abandoned_claim_has_failed() {
        let folder = Scratch::new().unwrap();
        let plan = plan(&folder, 4);
        let run = |test: &Test| Verdict { passed: test.name != "2", seconds: 0.0 };
        File::create(plan.claim(0)).unwrap();
        plan.work(run).unwrap();
        assert_eq!(plan.unclaimed(), 1);
        plan.work(run).unwrap();
        let passed: Vec<_> = plan.verdicts().map(|(_, verdict)| verdict.passed).collect();
        assert_eq!(passed, [false, true, false, true]);
    }
}
